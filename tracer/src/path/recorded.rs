//! One whole recording, sorted into legs.

use std::io::Read;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::thread;

use anyhow::Context;

use super::{Leg, Node, Tracker};
use crate::recording::{ReadError, Reader, Record};

const READERS: usize = 4;

pub struct Recorded {
    /// What the user calls it: its file's name.
    pub label: String,
    pub node: Node,
    pub legs: Vec<Leg>,
}

impl Recorded {
    /// Reads the files side by side, and returns them in order.
    pub fn read_all(paths: &[PathBuf]) -> anyhow::Result<Vec<Self>> {
        let open = |path: &PathBuf| {
            let label = path.display().to_string();
            Reader::open(path)
                .and_then(|reader| Self::read(label.clone(), reader))
                .with_context(|| format!("cannot read {label}"))
        };
        thread::scope(|scope| {
            let shares = paths.chunks(paths.len().div_ceil(READERS).max(1));
            let readers: Vec<_> =
                shares.map(|share| scope.spawn(move || share.iter().map(open).collect::<Vec<_>>())).collect();
            readers
                .into_iter()
                .flat_map(|reader| reader.join().unwrap_or_else(|panic| resume_unwind(panic)))
                .collect()
        })
    }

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
