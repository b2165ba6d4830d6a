//! Walks one packet through a ruleset as the kernel would. Where a match can't be decided the walk forks, and
//! branches that come to the same packet at the same rule merge again, so only the assumptions that matter remain.

mod chain;
mod ends;
mod history;
mod hooks;
mod host;
mod matching;
mod nat;
mod packet;
mod routing;
mod shortcuts;
mod translations;

use std::cell::Cell;
use std::net::SocketAddr;

pub use ends::{FinishedWalk, WalkEnd};
pub use shortcuts::Shortcuts;
pub use translations::{NatKind, Translation};

use self::ends::WalkEnds;
use self::history::{Histories, History};
use self::packet::{Endpoint, Packet, Walker};
use self::translations::NatLog;
use super::bits::{Bits, value_address};
use super::identity::Place;
use super::{Decision, HookPoint, Query, Replay, Ruleset, Tracking, Way};
use podpath_recording::{CtState, Hook};

/// How many rules and set elements a replay may look at, and how many steps it may keep. Chains that each jump
/// twice to the next double the walk at every level, without any loop.
const MAX_WORK: u64 = 20_000_000;
const MAX_STEPS: usize = 1_000_000;

struct Walk<'r> {
    ruleset: &'r Ruleset,
    query: Query<'r>,
    ipv6: bool,
    /// Where the rules of [`Query::without`] are.
    skipped: Vec<Place>,
    /// The conntrack entry was confirmed before this packet came, so no nat chain saw it.
    entry_is_older: bool,
    /// PREROUTING has nat rules.
    may_dnat: bool,
    hook: HookPoint,
    reached: Vec<HookPoint>,
    input: Bits,
    /// The packet has come back in over `lo`.
    looped: bool,
    /// The packet is known to get past here, so a branch that drops it is not the real one.
    survives: bool,
    histories: Histories<'r>,
    ends: WalkEnds<'r>,
    /// Every destination that a packet left destination NAT with. The walkers merge where there are many.
    destinations: Vec<Endpoint>,
    nat_log: NatLog,
    work: Cell<u64>,
    /// A reverse-path check was passed only because of [`Query::symmetric`].
    assumed_symmetry: Cell<bool>,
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
        let walk = run_walk(self, &first, false);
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
pub fn walk<'r>(ruleset: &'r Ruleset, query: &Query<'r>, dropped: bool) -> FinishedWalk<'r> {
    FinishedWalk::new(run_walk(ruleset, query, dropped))
}

fn run_walk<'r>(ruleset: &'r Ruleset, query: &Query<'r>, dropped: bool) -> Walk<'r> {
    let mut walk = Walk {
        ruleset,
        query: *query,
        ipv6: query.tuple.dst.is_ipv6(),
        skipped: query.without.iter().filter_map(|rule| ruleset.place_of(rule)).collect(),
        entry_is_older: dropped && nat::was_confirmed_earlier(query),
        may_dnat: false,
        hook: HookPoint::Prerouting,
        reached: Vec::new(),
        input: Bits::ZERO,
        looped: false,
        survives: false,
        histories: Histories::default(),
        ends: WalkEnds::default(),
        destinations: Vec::new(),
        nat_log: NatLog::default(),
        work: Cell::new(0),
        assumed_symmetry: Cell::new(false),
    };
    let start = Walker { packet: Packet::entering(query), history: History::default() };
    walk.traverse(start);

    walk.survives = false;
    if walk.is_over_budget() {
        walk.end_unknown(start, None, "there are too many ways through the rules to follow".into());
    } else if walk.ends.all().is_empty() {
        walk.end_unknown(
            start,
            None,
            "according to the rules, the packet does not get as far as it really did".into(),
        );
    }
    // A dropped packet's entry shows what NAT made of it, and its mark is compared with the walk's.
    let knows_nat = dropped && matches!(query.tracking, Tracking::Entry(_));
    for gap in ruleset.gaps.iter().filter(|gap| !(gap.only_translates && knows_nat)) {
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

    fn is_over_budget(&self) -> bool {
        self.work.get() > MAX_WORK || self.histories.size() > MAX_STEPS
    }
}
