//! NetworkPolicy semantics, what Calico's and kube-proxy's names mean, and the fix.

mod network_policy;
mod objects;
mod selector;

pub use objects::{Name, Objects};
