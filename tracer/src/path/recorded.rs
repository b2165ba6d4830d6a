//! One whole recording, sorted into legs.

use std::io::Read;

use super::{Leg, Node, Tracker};
use crate::recording::{ReadError, Reader, Record};

pub struct Recorded {
    /// What the user calls it: its file's name.
    pub label: String,
    pub node: Node,
    pub legs: Vec<Leg>,
}

impl Recorded {
    pub fn read(label: String, reader: Reader<impl Read>) -> Result<Self, ReadError> {
        let mut node = Node::new(reader.header().clone());
        let mut tracker = Tracker::default();
        for record in reader {
            let record = record?;
            if let (Some((packet, discarded)), Record::Event(event)) = (node.push(&record), &record) {
                tracker.push(event, &packet, discarded);
            }
        }
        Ok(Self { label, node, legs: tracker.into_legs() })
    }
}
