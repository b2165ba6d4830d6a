//! One hook: its base chains of all backends, connection tracking and NAT, in the order of their priorities.

use super::Walk;
use super::history::Assumption;
use super::packet::{Packet, Pool, Walker};
use crate::bits::{Span, name_value};
use crate::identity::Place;
use crate::model::Base;
use crate::op::Side;
use crate::{Chain, Family, HookPoint, Rule, Table};

const CONNTRACK_PRIORITY: i32 = -200;
const DNAT_PRIORITY: i32 = -100;
const SNAT_PRIORITY: i32 = 100;

/// Up to this many chains of one priority are tried in every order.
const MAX_PERMUTED: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Chain(Place),
    Conntrack,
    /// The kernel runs all nat chains from one hook function, whatever their own priorities.
    Nat(Side),
}

impl<'r> Walk<'r> {
    pub(super) fn pass(&mut self, hook: HookPoint, mut walkers: Pool) -> Pool {
        if walkers.0.is_empty() {
            return walkers;
        }
        self.hook = hook;
        self.reached.push(hook);
        let observed = self.query.hook.map(HookPoint::from);
        // From outside, a drop in a device's egress chain looks like one in POSTROUTING.
        let last = observed.map(|hook| if hook == HookPoint::Postrouting { HookPoint::Egress } else { hook });
        self.survives = observed.is_some_and(|observed| observed != hook) && last != Some(hook);
        self.note_bridge_rules(&walkers);

        let mut stages = self.chains_on(hook, false);
        match hook {
            HookPoint::Prerouting | HookPoint::Output if !self.looped => {
                stages.extend([
                    (CONNTRACK_PRIORITY, Stage::Conntrack),
                    (DNAT_PRIORITY, Stage::Nat(Side::Destination)),
                ]);
            }
            HookPoint::Input | HookPoint::Postrouting if !self.looped => {
                stages.push((SNAT_PRIORITY, Stage::Nat(Side::Source)));
            }
            // Over `lo` the packet keeps its entry, whose NAT is settled.
            _ => {}
        }
        stages.sort_by_key(|&(priority, _)| priority);
        for group in stages.chunk_by(|a, b| a.0 == b.0) {
            walkers = self.in_any_order(group, walkers, Self::stage);
        }
        if last == Some(hook) {
            self.finish(std::mem::take(&mut walkers));
        }
        walkers
    }

    fn stage(&mut self, stage: Stage, walkers: Pool) -> Pool {
        match stage {
            Stage::Conntrack => self.track(walkers),
            Stage::Nat(side) => self.nat(side, walkers),
            Stage::Chain(place) => {
                let (on_device, mut past) = self.split_by_device(place, walkers);
                let passed = self.base_chain(place, on_device);
                past.absorb(passed.accepted, &mut self.histories);
                past.absorb(passed.translated, &mut self.histories);
                past
            }
        }
    }

    /// The walkers that are or may be on one of the chain's devices, and those that are or may be on none.
    fn split_by_device(&mut self, place: Place, walkers: Pool) -> (Pool, Pool) {
        let chain = self.ruleset.chain_at(place);
        let Some(base) =
            chain.base.as_ref().filter(|base| matches!(base.hook, HookPoint::Ingress | HookPoint::Egress))
        else {
            return (walkers, Pool::default());
        };
        let (mut on, mut off) = (Pool::default(), Pool::default());
        for walker in walkers.0 {
            let device = if base.hook == HookPoint::Ingress { self.input } else { walker.packet.output };
            let is_on = |value: u128| {
                base.devices.iter().any(|name| match name.strip_suffix('*') {
                    Some(prefix) => Span::names_from(prefix).covers(Span::one(value)),
                    None => name_value(name) == value,
                })
            };
            match device.exact().map(is_on) {
                Some(true) => on.0.push(walker),
                Some(false) => off.0.push(walker),
                None => {
                    let fork = self.histories.fork(2);
                    for (pool, is) in [(&mut on, "is"), (&mut off, "is not")] {
                        let clause = format!("its device {is} one of chain {}'s", chain.name);
                        let history =
                            self.histories.assume(walker.history, fork, Assumption::Other(clause.into()));
                        pool.0.push(Walker { history, ..walker });
                    }
                }
            }
        }
        (on, off)
    }

    /// Chains of one priority run in the reverse order of their creation, which no dump shows.
    pub(super) fn in_any_order(
        &mut self,
        group: &[(i32, Stage)],
        walkers: Pool,
        mut run: impl FnMut(&mut Self, Stage, Pool) -> Pool,
    ) -> Pool {
        // A chain without rules that accepts is the same wherever it runs.
        let (idle, busy): (Vec<Stage>, Vec<Stage>) = group.iter().map(|&(_, stage)| stage).partition(
            |&stage| matches!(stage, Stage::Chain(place) if self.ruleset.chain_at(place).is_idle()),
        );
        let walkers = idle.into_iter().fold(walkers, |walkers, stage| run(self, stage, walkers));
        if busy.len() < 2 {
            return busy.into_iter().fold(walkers, |walkers, stage| run(self, stage, walkers));
        }
        let ways = if busy.len() <= MAX_PERMUTED { (1..=busy.len()).product() } else { busy.len() };
        let mut passed = Pool::default();
        for walker in walkers.0 {
            let fork = self.histories.fork(ways);
            for way in 0..ways {
                if self.is_over_budget() {
                    return passed;
                }
                let order = nth_order(&busy, way);
                let names: Vec<String> =
                    order.iter().take(MAX_PERMUTED).map(|&stage| self.stage_name(stage)).collect();
                let clause = format!(
                    "{} (their priority is the same, so the order is not known)",
                    names.join(" runs before ")
                );
                let history = self.histories.assume(walker.history, fork, Assumption::Other(clause.into()));
                let mut live = Pool::of(Walker { history, ..walker });
                for stage in order {
                    live = run(self, stage, live);
                    let changed = |after: &&Walker| {
                        Packet {
                            acceptor: walker.packet.acceptor,
                            acceptors_differ: walker.packet.acceptors_differ,
                            ..after.packet
                        } != walker.packet
                    };
                    if busy.len() > MAX_PERMUTED
                        && let Some(&after) = live.0.iter().find(changed)
                    {
                        self.end_unknown(
                            after,
                            None,
                            "many chains of one priority change the packet, in an order that is not known"
                                .into(),
                        );
                    }
                }
                passed.absorb(live, &mut self.histories);
            }
        }
        passed
    }

    fn stage_name(&self, stage: Stage) -> String {
        match stage {
            Stage::Conntrack => "connection tracking".into(),
            Stage::Nat(_) => "NAT".into(),
            Stage::Chain(place) => {
                let table = self.ruleset.table_at(place);
                format!("{} {} {}", table.backend, table.name, table[place.chain].name)
            }
        }
    }

    fn base_chains(&self) -> impl Iterator<Item = (Place, &'r Table, &'r Base)> + use<'r> {
        self.ruleset.base_chains().filter(|(_, table, _)| !table.dormant)
    }

    /// With their priorities, the lowest first.
    pub(super) fn chains_on(&self, hook: HookPoint, nat: bool) -> Vec<(i32, Stage)> {
        let on_hook = self
            .base_chains()
            .filter(|(_, table, base)| table.family.sees(self.ipv6) && base.hook == hook && base.nat == nat);
        let mut chains: Vec<_> =
            on_hook.map(|(place, _, base)| (base.priority, Stage::Chain(place))).collect();
        chains.sort_by_key(|&(priority, _)| priority);
        chains
    }

    pub(super) fn has_nat_rules(&self, hook: HookPoint) -> bool {
        let has_rules = |&(_, stage): &(i32, Stage)| matches!(stage, Stage::Chain(place) if !self.ruleset.chain_at(place).is_idle());
        self.chains_on(hook, true).iter().any(has_rules)
    }

    /// The bridge family's hooks see frames on a bridge's ports, of which a query says nothing.
    fn note_bridge_rules(&mut self, walkers: &Pool) {
        let discards = |chain: &Chain| {
            chain.base.as_ref().is_some_and(|base| base.drops) || chain.rules.iter().any(Rule::discards)
        };
        let filters =
            |table: &&Table| table.family == Family::Bridge && !table.dormant && table.chains().any(discards);
        let Some(table) = self.ruleset.tables().find(filters) else { return };
        for &walker in &walkers.0 {
            let device = match self.hook {
                HookPoint::Ingress => self.input,
                HookPoint::Egress => walker.packet.output,
                _ => return,
            };
            if self.may_be_bridge(device) {
                let why = format!(
                    "table bridge {} may drop it on a bridge, and podpath does not replay that family",
                    table.name
                );
                self.end_unknown(walker, None, why.into());
            }
        }
    }
}

/// Counts through all orders, and so that the first `stages.len()` each start with another stage.
fn nth_order(stages: &[Stage], mut number: usize) -> Vec<Stage> {
    let mut left = stages.to_vec();
    let mut order = Vec::new();
    while number > 0 && !left.is_empty() {
        let count = left.len();
        order.push(left.remove(number % count));
        number /= count;
    }
    order.append(&mut left);
    order
}
