//! podpath finds where a packet between Kubernetes nodes died, why, and what to change.
//!
//! This package is the command line, the output formats, `check`'s work on a cluster, and the pipeline of a live
//! trace. The rest is in the crates beside it: see `docs/architecture.md`.

// What only `trace`, `verify` and the agent call is unused elsewhere. The Linux build finds the code that is really dead.
#![cfg_attr(not(target_os = "linux"), allow(dead_code))]

pub mod cli;
mod cluster;
mod inputs;
#[cfg(target_os = "linux")]
mod lab_tools;
mod logger;
mod os;
mod released;
mod render;
mod selectors;
mod this_node;
#[cfg(target_os = "linux")]
mod trace;

#[doc(hidden)]
pub use released::{netfilter, recording};

/// The exit code of a command that could not run.
const EXIT_ERROR: u8 = 2;
