//! Scenarios that need a module, a kind of probe or a machine-wide setting that a machine may well lack or refuse.
//! `cargo xtask vm` has all of them.

pub(super) mod hooks;
pub(super) mod ipip;
pub(super) mod ipvs;
pub(super) mod limits;
mod queue;
pub(super) mod wireguard;
