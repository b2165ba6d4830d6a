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
        let mut legs = tracker.into_legs();
        for leg in &mut legs {
            let first = leg.events().next();
            leg.came_in = first.is_some_and(|event| node.is_entry(&event));
        }
        Ok(Self { label, node, legs })
    }
}
