//! The scenarios on this machine's kernel, and the means by which they are judged.

mod lab;
mod on_a_node;
mod readme;
mod real_rules;
mod verify;
mod wire;
