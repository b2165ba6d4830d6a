//! The Rust items of release 0.1.0, under their old paths and with their old shapes. podpath itself uses none.
//!
//! What has not changed is re-exported by name. What has is a thin wrapper that converts and calls the current code.

pub mod netfilter;
pub mod recording;
