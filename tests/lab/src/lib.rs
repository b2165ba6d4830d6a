//! Kubernetes nodes as network namespaces, and the faults that podpath must explain.
//!
//! A [`Cluster`] says what exists, and a [`Lab`] builds it. The lab knows podpath only by its command line.
//! Namespaces and files are held by descriptor, so that they go with the process however it ends.

mod lab;
mod model;
mod netns;
mod podpath;
mod released;
pub mod rules;
pub mod scenario;
pub mod scenarios;
mod scratch;
mod timeouts;
mod tools;
mod traffic;
pub mod wire;
pub mod wiring;

pub use lab::{FABRIC, Lab, Recording, in_parallel};
pub use model::{
    Backend, Calico, Cluster, Dual, Family, Node, Pod, Port, Protocol, Proxy, Role, Service, policy,
};
pub use netns::Netns;
pub use podpath::{Finished, Podpath, Trace};
pub use released::patience;
pub use scratch::Scratch;
pub use timeouts::long_timeout;
pub use tools::{Missing, Tools};
pub use traffic::{Attempt, Client, Connection, Seen, Serve, Server};
pub use wiring::Wiring;
