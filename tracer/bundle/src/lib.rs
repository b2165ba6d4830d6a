//! Reads support bundles and archives as snapshots and Kubernetes objects.
