//! One client's traffic: what the client must see, and what podpath must say of it.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::judge::Check;
use super::{Stage, WEB};
use crate::lab::in_parallel;
use crate::{Attempt, Client, Family, Netns, Protocol, Seen};

type Talk = Arc<dyn Fn(&Stage, &Client, &Netns) -> Result<Attempt> + Send + Sync>;

#[derive(Clone)]
pub struct Flow {
    pub(super) from: &'static str,
    pub(super) to: Option<(&'static str, u16)>,
    family: Option<Family>,
    kind: Option<fn(SocketAddr) -> Client>,
    source_port: u16,
    talk: Option<Talk>,
    times: usize,
    pub(super) sometimes: bool,
    pub(super) seen: Seen,
    pub(super) cause: Option<&'static str>,
    pub(super) checks: Vec<Check>,
}

/// Traffic from a pod or a node to [`WEB`], or to its Service.
pub fn from(place: &'static str) -> Flow {
    Flow {
        from: place,
        to: None,
        family: None,
        kind: None,
        source_port: 0,
        talk: None,
        times: 1,
        sometimes: false,
        seen: Seen::Answered,
        cause: None,
        checks: Vec::new(),
    }
}

/// What is sent.
impl Flow {
    /// To a pod, a node, `svc/NAME` or an address.
    pub fn to(self, place: &'static str, port: u16) -> Self {
        Self { to: Some((place, port)), ..self }
    }

    pub fn over(self, family: Family) -> Self {
        Self { family: Some(family), ..self }
    }

    /// Another client than the scenario's, such as [`Client::dns`].
    pub fn client(self, kind: fn(SocketAddr) -> Client) -> Self {
        Self { kind: Some(kind), ..self }
    }

    pub fn source_port(self, source_port: u16) -> Self {
        Self { source_port, ..self }
    }

    /// A conversation in place of one request and its echo. It gets the client and the client's namespace.
    pub fn talk(
        self,
        talk: impl Fn(&Stage, &Client, &Netns) -> Result<Attempt> + Send + Sync + 'static,
    ) -> Self {
        Self { talk: Some(Arc::new(talk)), ..self }
    }

    /// So many clients at once.
    pub fn times(self, times: usize) -> Self {
        Self { times, ..self }
    }

    /// Some of the clients meet the fault, and the others are answered and must be `delivered`.
    pub fn sometimes(self) -> Self {
        Self { sometimes: true, ..self }
    }
}

/// The outcome, which also says what the client must see.
impl Flow {
    pub fn delivered(self, node: &str) -> Self {
        self.outcome("delivered", Seen::Answered).on(node).lacks("/verdict/cause")
    }

    pub fn dropped(self, cause: &'static str, node: &str) -> Self {
        self.failure("dropped", cause, Seen::Timeout).on(node)
    }

    pub fn refused(self, cause: &'static str, node: &str) -> Self {
        self.failure("refused", cause, Seen::Refused).on(node)
    }

    pub fn lost(self, cause: &'static str, node: &str) -> Self {
        self.failure("lost", cause, Seen::Timeout).on(node)
    }

    pub fn unanswered(self, node: &str) -> Self {
        self.failed("application").outcome("unanswered", Seen::Silence).on(node)
    }

    pub fn unknown(self, node: &str) -> Self {
        self.outcome("unknown", Seen::Timeout).on(node)
    }

    /// After [`unknown`](Self::unknown): the verdict suspects this cause, and its command must cure the fault.
    pub fn suspecting(self, cause: &'static str) -> Self {
        Self { cause: Some(cause), ..self.has("/verdict/cause", cause) }
    }

    /// By a host that is not recorded, so for no known cause.
    pub fn refused_outside(self) -> Self {
        self.outcome("refused", Seen::Refused).lacks("/verdict/cause")
    }

    /// Healthy traffic whose end the recordings may not show.
    pub fn not_failed(self) -> Self {
        self.outcome("delivered|unknown", Seen::Answered)
    }

    /// For a cause that fits more than one outcome.
    pub fn failed(self, cause: &'static str) -> Self {
        let flow = self.outcome("dropped|refused|lost|unanswered", Seen::Timeout);
        Self { cause: Some(cause), ..flow.has("/verdict/cause", cause) }
    }

    /// After the outcome: the client sees this instead.
    pub fn seeing(self, seen: Seen) -> Self {
        Self { seen, ..self }
    }

    pub fn on(self, node: &str) -> Self {
        self.has("/verdict/node", node)
    }

    /// After the outcome: it is the reply that fails.
    pub fn on_reply(self) -> Self {
        self.has("/verdict/direction", "reply")
    }

    fn outcome(self, outcome: &str, seen: Seen) -> Self {
        self.seeing(seen).has("/verdict/outcome", outcome)
    }

    fn failure(self, outcome: &str, cause: &'static str, seen: Seen) -> Self {
        self.failed(cause).outcome(outcome, seen).has("/verdict/direction", "request")
    }
}

/// The rest of the verdict.
impl Flow {
    /// The flow's JSON has this value here, or one of several separated by `|`. A last `*` stands for any ending.
    pub fn has(mut self, pointer: &'static str, value: &str) -> Self {
        self.checks.retain(|check| !matches!(check, Check::Has(earlier, _) if *earlier == pointer));
        self.check(Check::Has(pointer, value.into()))
    }

    pub fn lacks(self, pointer: &'static str) -> Self {
        self.check(Check::Lacks(pointer))
    }

    /// The verdict has this phrase as whole words, in any case; `|` and `*` are as for [`has`](Self::has).
    pub fn says(self, phrase: &str) -> Self {
        self.check(Check::Says("/verdict", phrase.into()))
    }

    pub fn summary_says(self, phrase: &str) -> Self {
        self.check(Check::Says("/verdict/summary", phrase.into()))
    }

    pub fn fix_says(self, phrase: &str) -> Self {
        self.check(Check::Says("/verdict/fix", phrase.into()))
    }

    pub fn fix_never_says(self, phrase: &str) -> Self {
        self.check(Check::NeverSays("/verdict/fix", phrase.into()))
    }

    pub fn degraded_says(self, phrase: &str) -> Self {
        self.check(Check::Says("/verdict/degraded", phrase.into()))
    }

    /// The flow's JSON has a number here that is no smaller.
    pub fn at_least(self, pointer: &'static str, minimum: f64) -> Self {
        self.check(Check::AtLeast(pointer, minimum))
    }

    /// The fix is a command to run on this node.
    pub fn fix_on(self, node: &str) -> Self {
        self.has("/verdict/fix_node", node)
    }

    /// podpath has tried the fix on its model, and says that it is enough.
    pub fn fix_tested(self) -> Self {
        self.has("/verdict/fix_tested", "true")
    }

    /// The same for a fix that is a policy. That is tried on the objects, so this holds only with them.
    pub fn policy_fix_tested(self) -> Self {
        self.check(Check::Says("/verdict/fix_tested", "true".into()))
    }

    /// The fix is not enough, and podpath names what lies behind the fault.
    pub fn then_blocked(self, cause: &str, node: &str) -> Self {
        self.has("/verdict/fix_tested", "false")
            .has("/verdict/next_obstacles/0/cause", cause)
            .has("/verdict/next_obstacles/0/node", node)
    }

    pub fn rule(self, backend: &str, table: &str, chain: &str) -> Self {
        self.has("/verdict/rule/backend", backend)
            .has("/verdict/rule/table", table)
            .has("/verdict/rule/chain", chain)
    }

    pub fn index(self, index: u32) -> Self {
        self.has("/verdict/rule/index", &index.to_string())
    }

    pub fn rule_says(self, phrase: &str) -> Self {
        self.check(Check::Says("/verdict/rule/text", phrase.into()))
    }

    /// The node's own iptables prints the verdict's rule at the verdict's position.
    pub fn rule_in_place(self) -> Self {
        self.check(Check::RuleInPlace)
    }

    /// Exactly these, in any order.
    pub fn policies(self, names: &[&str]) -> Self {
        self.check(Check::Policies(names.iter().map(|&name| name.into()).collect()))
    }

    /// The request's hops pass these nodes, in this order.
    pub fn via(self, nodes: &'static [&'static str]) -> Self {
        self.check(Check::Via(nodes))
    }

    /// The verdict lists steering of this kind on this node, and its rule or route has this phrase.
    pub fn steered(self, what: &'static str, node: &'static str, phrase: &'static str) -> Self {
        self.check(Check::Steered { what, node, phrase })
    }

    /// A hop on this node is this event, such as `hook_drop`, of a netfilter hook.
    pub fn hook(self, node: &str, hook: &str, event: &str) -> Self {
        self.check(Check::Hop(
            [("node", node), ("hook", hook), ("event", event)].map(|(key, it)| (key, it.into())),
        ))
    }

    fn check(mut self, check: Check) -> Self {
        self.checks.push(check);
        self
    }
}

impl Flow {
    /// The client, before it has sent anything.
    pub(crate) fn build_client(&self, stage: &Stage) -> Result<Client> {
        let plan = &stage.plan;
        let usual = if plan.through_service { ("svc/web", plan.service_port) } else { (WEB, plan.port) };
        let (place, port) = self.to.unwrap_or(usual);
        let address = stage.lab.cluster.ip(&stage.fill(place)?, self.family.unwrap_or(plan.family))?;
        let kind =
            self.kind.unwrap_or(if plan.protocol == Protocol::Udp { Client::udp } else { Client::tcp });
        Ok(kind(SocketAddr::new(address, port)).source_port(self.source_port))
    }

    /// Sends the traffic. A client gives up early only where it is `expected` to.
    pub(super) fn attempts(&self, stage: &Stage, expected: Seen) -> Result<Vec<Attempt>> {
        let (client, netns) = (self.build_client(stage)?.awaiting(expected), stage.lab.at(self.from)?);
        in_parallel(0..self.times, |_| match &self.talk {
            Some(talk) => talk(stage, &client, netns),
            None => client.run(netns),
        })
    }

    pub(super) fn expect(&self, stage: &Stage, seen: Seen) -> Result<()> {
        for attempt in self.attempts(stage, seen)? {
            ensure!(attempt.seen == seen, "{}", self.unexpected(&attempt, seen));
        }
        Ok(())
    }

    pub(super) fn expect_answer(&self, stage: &Stage) -> Result<()> {
        self.expect(stage, Seen::Answered)
    }

    pub(super) fn unexpected(&self, attempt: &Attempt, expected: Seen) -> String {
        format!("{} → {}: the client saw {:?}, not {expected:?}", self.from, attempt.to, attempt.seen)
    }
}
