//! Clients and servers that run inside this process, with their sockets in the lab's namespaces.

mod client;
mod server;

pub use client::{Attempt, Client, Seen};
pub use server::{Serve, Server};
