//! The routing rule and the route that chose a passage's device.

use super::passage::Passage;
use crate::diagnose::words;
use podpath_recording::{
    Link, Mark, Route, RouteQuery, Routed, RoutingAction, RoutingRule, Snapshot, TABLE_LOCAL, TABLE_MAIN,
};

#[derive(Clone, Copy)]
pub struct RouteChoice<'a> {
    pub state: &'a Snapshot,
    pub query: RouteQuery<'a>,
    pub routed: Routed<'a>,
    /// Absent where one of the kernel's own three decided.
    pub rule: Option<&'a RoutingRule>,
}

impl<'a> RouteChoice<'a> {
    /// None unless a snapshot's routes lead to the device that the packet was seen on.
    pub fn of(passage: &Passage<'a>) -> Option<Self> {
        let marks = match tests_marks(passage) {
            // Rules after routing may have changed the mark, and a socket may have set one that no rule shows.
            true => [
                passage.rules().and_then(|rules| rules.routing_mark),
                passage.last_mark(),
                Some(passage.first_mark),
            ],
            false => [Some(Mark(0)), None, None],
        };
        let choices = marks.into_iter().flatten().flat_map(|mark| {
            let input = passage.input().map(|link| link.name.as_str());
            let query = RouteQuery { dst: passage.after.dst, src: Some(passage.before.src), input, mark };
            passage.states().map(move |state| Self::new(state, query))
        });
        choices.into_iter().find(|choice| choice.fits(passage))
    }

    pub fn new(state: &'a Snapshot, query: RouteQuery<'a>) -> Self {
        Self { state, query, routed: state.route(&query), rule: state.deciding_rule(&query) }
    }

    fn fits(&self, passage: &Passage<'_>) -> bool {
        let hops = self.routed.next_hops();
        let dropped_towards = passage.dropped.and_then(|step| step.event.route_device);
        let seen = passage.output().map(|link| link.index).or(dropped_towards);
        let is_loopback = |device| self.state.link(device).is_some_and(|link| link.loopback);
        match seen {
            _ if self.routed == Routed::Unsure => false,
            Some(device) if !is_loopback(device) => hops.iter().any(|hop| hop.device == device),
            Some(_) => hops.is_empty(),
            None => hops.is_empty() || passage.dropped.is_none(),
        }
    }

    pub fn route(&self) -> Option<&'a Route> {
        if let Routed::By(route) = self.routed { Some(route) } else { None }
    }

    pub fn device(&self) -> Option<&'a Link> {
        self.state.link(self.routed.next_hops().first()?.device)
    }

    /// The bits of the packet's mark that made the rule apply.
    pub fn selecting_mark(&self) -> Option<Mark> {
        let (_, mask) = self.rule.filter(|rule| !rule.invert)?.mark?;
        Some(Mark(self.query.mark.0 & mask.0)).filter(|mark| mark.0 != 0)
    }

    /// As in `routing rule "100: from 10.0.0.7 lookup 2" chose the route "default via 10.0.1.1 dev eth1 table 2"`.
    pub fn in_words(&self) -> String {
        let route = self.route().map(|route| words::route(self.state, route));
        match (self.rule.map(rule_text), route) {
            (Some(rule), Some(route)) => format!("the routing rule \"{rule}\" chose the route {route}"),
            (Some(rule), None) => format!("the routing rule \"{rule}\" discarded it"),
            (None, Some(route)) => format!("it took the route {route}"),
            (None, None) => format!("no route leads to {}", self.query.dst),
        }
    }
}

pub fn has_policy_routing(passage: &Passage<'_>) -> bool {
    passage.states().flat_map(|state| &state.routing_rules).any(|rule| !rule.is_default())
}

pub fn tests_marks(passage: &Passage<'_>) -> bool {
    passage.states().any(|state| state.routes_by_mark())
}

/// As `ip rule` prints it.
pub fn rule_text(rule: &RoutingRule) -> String {
    let mark = |(value, mask): (Mark, Mark)| match mask.0 {
        u32::MAX => format!("fwmark {value}"),
        _ => format!("fwmark {value}/{mask}"),
    };
    let parts = [
        Some(format!("{}:", rule.priority)),
        rule.invert.then(|| "not".to_owned()),
        Some(rule.from.map_or_else(|| "from all".to_owned(), |net| format!("from {net}"))),
        rule.to.map(|net| format!("to {net}")),
        rule.mark.map(mark),
        rule.input.as_ref().map(|name| format!("iif {name}")),
        rule.output.as_ref().map(|name| format!("oif {name}")),
        Some(match rule.action {
            RoutingAction::Table(table) => format!("lookup {}", table_name(table)),
            RoutingAction::Goto(priority) => format!("goto {priority}"),
            RoutingAction::Blackhole => "blackhole".to_owned(),
            RoutingAction::Unreachable => "unreachable".to_owned(),
            RoutingAction::Prohibit => "prohibit".to_owned(),
            RoutingAction::Other => "nop".to_owned(),
        }),
        rule.suppress_prefix_length.map(|length| format!("suppress_prefixlength {length}")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

pub fn table_name(table: u32) -> String {
    match table {
        TABLE_MAIN => "main".to_owned(),
        TABLE_LOCAL => "local".to_owned(),
        other => other.to_string(),
    }
}
