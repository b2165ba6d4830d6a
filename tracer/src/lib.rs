//! podpath finds where a packet between Kubernetes nodes died, why, and what to change.
//!
//! Data flows one way: capture → recording → path → diagnose → render. Only `capture` and `cluster`
//! touch the outside world. The supported interface is the command line, not this library.

mod capture;
mod cause;
pub mod cli;
mod cluster;
mod diagnose;
mod doctor;
#[doc(hidden)]
pub mod netfilter;
mod path;
mod policy;
mod prose;
#[doc(hidden)]
pub mod recording;
mod render;
