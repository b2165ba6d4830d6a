//! `podpath check` on a real cluster. `cargo xtask cluster --test` starts one and runs these beside it, one at a
//! time. Each leaves the cluster as it found it, with the metrics API failing.

mod agent;
mod by_hand;
mod certificates;
mod leftovers;
mod load;
mod monitoring;
mod names;
mod outages;
mod outside;
mod refusals;
mod services;
mod shell;
mod targets;
mod transports;
