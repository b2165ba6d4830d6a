//! Label selectors are part of the Kubernetes model.

pub use crate::kubernetes::{Labels, Selector};
