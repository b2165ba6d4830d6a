//! `podpath check` on a real cluster. `cargo xtask cluster --test` starts one and runs these beside it, one at a
//! time. Each leaves the cluster as it found it, with the metrics API failing.

mod by_hand;
mod leftovers;
mod load;
mod outages;
mod refusals;
mod shell;
mod targets;
mod transports;
