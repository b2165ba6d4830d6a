//! podpath finds where a packet between Kubernetes nodes died, why, and what to change.
//!
//! This package is the command line, the output formats, `check`'s work on a cluster, and the pipeline of a live
//! trace. The rest is in the crates beside it: see `docs/architecture.md`.

pub mod cli;
mod cluster;
mod inputs;
mod lab_tools;
mod logger;
mod released;
mod render;
mod this_node;
mod trace;

#[doc(hidden)]
pub use released::{netfilter, recording};

/// The exit code of a command that could not run.
const EXIT_ERROR: u8 = 2;
