//! The NetworkPolicy object is part of the Kubernetes model.

pub use crate::kubernetes::network_policy::*;
