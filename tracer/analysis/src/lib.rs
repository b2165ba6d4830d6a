//! From records and Kubernetes objects to verdicts. Pure: it uses no file, clock, process or kernel.

mod cause;
mod command;
pub mod consistency;
pub mod diagnose;
pub mod doctor;
mod finding;
mod fix;
pub mod kubernetes;
pub mod path;
pub mod policy;
pub mod prose;

pub use command::{Command, Token};
pub use finding::{Clause, Finding, Rules};
pub use fix::{Change, Fix, FixCommand, FixTest, Location, Obstacle};
