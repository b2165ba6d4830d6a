//! Replaces the names and addresses in records and Kubernetes objects.
