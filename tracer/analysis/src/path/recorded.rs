//! One whole recording, sorted into legs.

use podpath_recording::{Header, Record};

use super::captured::CaptureIntake;
use super::{Leg, RecordedNode, Tracker};

pub struct Recorded {
    /// What the user calls it: its file's name.
    pub label: String,
    pub node: RecordedNode,
    pub legs: Vec<Leg>,
}

impl Recorded {
    /// Stops at the source's first error.
    pub fn from_records<E>(
        label: String,
        header: Header,
        records: impl IntoIterator<Item = Result<Record, E>>,
    ) -> Result<Self, E> {
        let mut node = RecordedNode::new(header);
        let mut tracker = Tracker::default();
        let mut intake = node.is_capture().then(CaptureIntake::default);
        for record in records {
            let mut record = record?;
            if let (Some((packet, discarded)), Record::Event(event)) = (node.push(&record), &mut record) {
                match &mut intake {
                    Some(intake) => intake.push(&mut tracker, event, &packet),
                    None => drop(tracker.push(event, &packet, discarded)),
                }
            }
        }
        let mut legs = tracker.into_legs();
        if let Some(intake) = intake {
            node.left_out = intake.finish(&mut legs);
        }
        for leg in &mut legs {
            let first = leg.events().next();
            leg.came_in = first.is_some_and(|event| node.is_entry(&event));
        }
        Ok(Self { label, node, legs })
    }
}
