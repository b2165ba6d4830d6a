//! Kubernetes nodes as network namespaces, and the faults that podpath must explain.
