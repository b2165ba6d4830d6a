//! Walks one packet through a ruleset as the kernel would. Where a match can't be decided the walk forks, and
//! ways that come to the same packet at the same rule merge again, so only the doubts that matter remain.

mod chain;
mod ends;
mod hooks;
mod host;
mod matching;
mod nat;
mod packet;
mod trail;
mod way;

use std::cell::Cell;
use std::net::SocketAddr;

pub use ends::{End, Walked};

use self::ends::Ends;
use self::packet::{Endpoint, Packet, Walker};
use self::trail::{Trail, Trails};
use super::bits::{Bits, value_address};
use super::{Decision, HookPoint, Query, Replay, Ruleset, Tracking, Way};
use crate::recording::{CtState, Hook};

/// How many rules and set elements a replay may look at, and how many steps it may keep. Chains that each jump
/// twice to the next double the walk at every level, without any loop.
const MOST_WORK: u64 = 20_000_000;
const MOST_STEPS: usize = 1_000_000;

struct Walk<'r> {
    ruleset: &'r Ruleset,
    query: Query<'r>,
    ipv6: bool,
    /// The conntrack entry was confirmed before this packet came, so no nat chain saw it.
    entry_is_older: bool,
    /// PREROUTING has nat rules.
    may_dnat: bool,
    hook: HookPoint,
    reached: Vec<HookPoint>,
    input: Bits,
    /// The packet has come back in over `lo`.
    looped: bool,
    /// The packet is known to get past here, so a way that drops it is not the real one.
    survives: bool,
    trails: Trails<'r>,
    ends: Ends<'r>,
    /// Every destination that a packet left destination NAT with. The walkers blur where there are many.
    destinations: Vec<Endpoint>,
    work: Cell<u64>,
    /// A reverse-path check was passed on the strength of [`Query::symmetric`].
    took_symmetry: Cell<bool>,
}

impl Ruleset {
    pub fn replay(&self, query: &Query<'_>) -> Replay {
        walk(self, query, false).summary()
    }

    /// Every destination that NAT could give a new connection like the query's, its own among them if no rule
    /// need apply. `None` where that is not sure.
    pub fn destinations(&self, query: &Query<'_>) -> Option<Vec<SocketAddr>> {
        let hook =
            if matches!(query.way, Way::FromNode | Way::Loopback) { Hook::Output } else { Hook::Prerouting };
        let first = Query { tracking: Tracking::State(CtState::New), hook: Some(hook), ..*query };
        let walk = travelled(self, &first, false);
        if walk.ends.all().iter().any(|end| end.result == Decision::Unknown) {
            return None;
        }
        let exact = |end: &Endpoint| {
            Some(SocketAddr::new(value_address(end.address.exact()?, walk.ipv6), end.port.exact()? as u16))
        };
        let mut destinations = walk.destinations.iter().map(exact).collect::<Option<Vec<_>>>()?;
        destinations.sort();
        destinations.dedup();
        Some(destinations)
    }
}

/// With `dropped`, the query's conntrack entry is that of a packet which never reached the end of its hooks.
pub fn walk<'r>(ruleset: &'r Ruleset, query: &Query<'r>, dropped: bool) -> Walked<'r> {
    Walked::new(travelled(ruleset, query, dropped))
}

fn travelled<'r>(ruleset: &'r Ruleset, query: &Query<'r>, dropped: bool) -> Walk<'r> {
    let mut walk = Walk {
        ruleset,
        query: *query,
        ipv6: query.tuple.dst.is_ipv6(),
        entry_is_older: dropped && nat::was_confirmed_earlier(query),
        may_dnat: false,
        hook: HookPoint::Prerouting,
        reached: Vec::new(),
        input: Bits::ZERO,
        looped: false,
        survives: false,
        trails: Trails::default(),
        ends: Ends::default(),
        destinations: Vec::new(),
        work: Cell::new(0),
        took_symmetry: Cell::new(false),
    };
    let start = Walker { packet: Packet::entering(query), trail: Trail::default() };
    walk.travel(start);

    walk.survives = false;
    if walk.is_spent() {
        walk.end_unknown(start, None, "the rules have too many ways through them to follow".into());
    } else if walk.ends.all().is_empty() {
        walk.end_unknown(start, None, "by the rules, the packet never gets as far as it did".into());
    }
    for gap in &ruleset.gaps {
        if gap.family.sees(walk.ipv6) && gap.hook.is_none_or(|hook| walk.reached.contains(&hook)) {
            walk.end_unknown(start, None, gap.reason.as_str().into());
        }
    }
    walk
}

impl Walk<'_> {
    fn spend(&self, work: u64) {
        self.work.set(self.work.get().saturating_add(work));
    }

    fn is_spent(&self) -> bool {
        self.work.get() > MOST_WORK || self.trails.size() > MOST_STEPS
    }
}
