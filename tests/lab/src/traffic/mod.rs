//! Clients and servers that run inside this process, with their sockets in the lab's namespaces.

mod client;
mod connection;
mod server;

pub use client::{Attempt, Client, Seen};
pub use connection::Connection;
pub use server::{Serve, Server};
