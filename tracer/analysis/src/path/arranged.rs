//! A flow that a capture has. Its legs have an order of their own, because TTLs and devices do not give one.

use super::{Direction, Flow, Step};

impl Flow<'_> {
    /// Puts the legs in order, from the client's side to the server's. A capture's own events do not show its place.
    pub fn arrange(&mut self, order: &[usize]) {
        self.order = order.iter().map(|&leg| leg as u16).collect();
        self.first_legs = [Direction::Request, Direction::Reply].map(|direction| {
            let nearness = |step: &&Step| (step.packet.is_reset(), self.rank(step.leg, direction));
            self.sent(direction).min_by_key(nearness).map(|step| step.leg)
        });
        let nearest = self.steps.iter().min_by_key(|step| self.rank(step.leg, Direction::Request));
        let own = nearest.filter(|step| step.direction == Direction::Request).map(|step| step.packet.tuple);
        self.tuples.sort_by_key(|&tuple| Some(tuple) != own);
        // One capture's snap length may cut off the timestamps that another has, and its packets would then differ.
        let lacks_timestamps =
            |leg: &[Step]| leg.iter().all(|step| step.packet.timestamp == 0 || step.packet.mss != 0);
        if self.legs().any(lacks_timestamps) {
            self.steps.iter_mut().for_each(|step| step.packet.timestamp = 0);
        }
    }

    /// Whether it has been [arranged](Self::arrange), as every flow with a capture is.
    pub fn has_capture(&self) -> bool {
        !self.order.is_empty()
    }

    /// In a flow with a capture: how many legs this direction's packets pass before this one.
    pub fn rank(&self, leg: usize, direction: Direction) -> Option<usize> {
        let place = self.order.iter().position(|&it| usize::from(it) == leg)?;
        Some(if direction == Direction::Request { place } else { self.order.len() - 1 - place })
    }

    /// In a flow with a capture: each leg's steps, in the order in which this direction's packets pass the legs.
    pub fn legs_toward(&self, direction: Direction) -> Vec<&[Step]> {
        let mut legs: Vec<_> = self.legs().collect();
        legs.sort_by_key(|leg| self.rank(leg[0].leg, direction));
        legs
    }

    pub fn is_captured(&self, step: &Step) -> bool {
        self.node(step.node).is_capture()
    }
}
