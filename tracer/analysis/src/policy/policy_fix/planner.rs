//! Goes along a flow's checkpoints, and tries new policies at each denial until one works.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use podpath_recording::{Proto, Tuple};

use super::manifest::{Manifest, Scope};
use super::opening::{Form, Opening, Place, Probe, Purpose, Remote, Traffic};
use super::{PolicyFix, forms};
use crate::kubernetes::policy::Action;
use crate::kubernetes::{Objects, Pod, Selector, Service, ServicePort};
use crate::path::DNS_PORT;
use crate::policy::reach::{
    Check, Checkpoint, DecidedBy, Decision, Evaluator, Leg, Packet, Question, Reach, Stage, Subject,
};
use crate::policy::{Addresses, Side};

/// The backends of a Service that are looked at. They are replicas, so more would add nothing.
const MAX_BACKENDS: usize = 32;

pub struct Planner<'e, 'a> {
    evaluator: &'e Evaluator<'a>,
    addresses: Addresses<'e>,
    openings: Vec<Opening>,
    /// Replicas meet the same denial, and need it tried only once.
    tried: BTreeSet<Denial>,
    /// The client, if its own egress denies the flow, with its address.
    confined: Option<(&'a Pod, IpAddr)>,
    /// What to do about the first denial that no new policy lifts.
    obstacle: Option<String>,
    is_tested: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Denial {
    namespace: Option<String>,
    selectors: Vec<Selector>,
    checkpoint: (Side, Stage),
    traffic: Traffic,
    remote: Remote,
    local: Option<Remote>,
    by: DecidedBy,
}

/// What the checkpoint does with the packet once a new policy is there.
enum Effect {
    Allows {
        is_sure: bool,
    },
    /// With the explicit Deny that does it, if one does.
    Denies(Option<DecidedBy>),
}

impl<'e, 'a> Planner<'e, 'a> {
    pub fn new(evaluator: &'e Evaluator<'a>, addresses: Addresses<'e>) -> Self {
        let (openings, tried, confined, obstacle) = Default::default();
        Self { evaluator, addresses, openings, tried, confined, obstacle, is_tested: true }
    }

    /// A checkpoint that the flow must pass.
    pub fn pass(&mut self, check: &Check<'a>) {
        match check.result {
            Reach::Denied => self.lift(check),
            Reach::Unknown => self.is_tested = false,
            Reach::Allowed => {}
        }
    }

    /// A checkpoint that is known to deny the flow.
    pub fn lift(&mut self, check: &Check<'a>) {
        if let (Subject::Pod(pod), Side::Egress) = (check.at.subject, check.at.side) {
            self.confined = Some((pod, check.packet.source));
        }
        let purpose = if check.leg == Leg::Tunnel { Purpose::Tunnel } else { Purpose::Flow };
        if !self.open(check, purpose) {
            self.obstacle.get_or_insert_with(|| advice(check));
        }
    }

    /// Where a flow that was dropped at `dropped` would be denied next: further on its path, and on the way to the
    /// Service's other backends, since the client can't choose among them. `client` is the flow before any NAT.
    pub fn pass_the_rest(&mut self, dropped: &Check<'a>, client: Tuple) {
        let (objects, seen) = (self.evaluator.objects(), dropped.packet);
        let mut questions = questions_to(objects, Packet::from(client));
        let reached = (dropped.leg == Leg::Request).then_some(SocketAddr::new(seen.destination, seen.port));
        if let Some(server) = reached.filter(|&server| server != client.destination()) {
            questions.retain(|question| question.service.is_some());
            let packet = Packet { destination: server.ip(), port: server.port(), ..client.into() };
            questions.push(Question { packet, service: Some(client.destination()) });
        }
        let probe = Probe::of(dropped);
        for question in BTreeSet::from_iter(questions) {
            let checks = self.checks(&question);
            let passed = checks.iter().position(|check| check.leg == dropped.leg && probe.is_at(check));
            let is_own_path =
                reached == Some(SocketAddr::new(question.packet.destination, question.packet.port));
            let start = passed.filter(|_| is_own_path).map_or(0, |place| place + 1);
            checks.iter().skip(start).for_each(|check| self.pass(check));
        }
    }

    /// The fix, and whether it was found to allow the flow at every checkpoint.
    pub fn finish(mut self) -> (PolicyFix, bool) {
        if let Some(advice) = self.obstacle {
            return (PolicyFix::Impossible(advice), false);
        }
        self.open_dns();
        (PolicyFix::Openings(self.openings), self.is_tested)
    }

    /// Where the objects don't give the whole path, they may still have the two pods.
    fn checks(&self, question: &Question) -> Vec<Check<'a>> {
        let (answer, packet) = (self.evaluator.answer(question), question.packet);
        if answer.result != Reach::Unknown || !answer.checks.is_empty() {
            return answer.checks;
        }
        let ends = [(packet.source, Side::Egress), (packet.destination, Side::Ingress)];
        let pods =
            ends.into_iter().filter_map(|(at, side)| Some((self.evaluator.objects().pod_at(at)?, side)));
        pods.map(|(pod, side)| self.evaluator.check(Checkpoint::pod(pod, side), packet)).collect()
    }

    /// A client that may not ask for the server's address can't connect by name.
    fn open_dns(&mut self) {
        let Some((client, source)) = self.confined else { return };
        let objects = self.evaluator.objects();
        let Some(service) = objects.dns_service() else { return };
        let Some(address) = service.addresses().find(|address| address.is_ipv6() == source.is_ipv6()) else {
            return;
        };
        let checks = |proto| {
            let packet = Packet { proto, source, source_port: None, destination: address, port: DNS_PORT };
            let questions = to_backends(objects, service, packet);
            questions.iter().flat_map(|question| self.checks(question)).collect::<Vec<_>>()
        };
        let (udp, tcp) = (checks(Proto::UDP), checks(Proto::TCP));
        let is_clients = |check: &Check<'_>| {
            check.at.side == Side::Egress
                && matches!(check.at.subject, Subject::Pod(pod) if pod.name == client.name)
        };
        if udp.iter().any(|check| is_clients(check) && check.result == Reach::Denied) {
            for check in udp.iter().chain(&tcp).filter(|check| check.result == Reach::Denied) {
                self.is_tested &= self.open(check, Purpose::Dns);
            }
        }
    }

    /// False where no new policy lifts the denial without denying something else.
    fn open(&mut self, check: &Check<'a>, purpose: Purpose) -> bool {
        let denial = self.denial(check);
        if !self.tried.insert(denial.clone()) {
            return true;
        }
        let mut avoids_isolation = false;
        for (form, passes) in forms::forms(self.evaluator, check, &denial.remote) {
            let mut candidates = denial
                .selectors
                .iter()
                .map(|selector| denial.opening(check, purpose, selector, &form, passes));
            let harmless =
                candidates.clone().find(|it| !forms::isolates(self.evaluator, &it.place, check.at));
            let is_harmless = harmless.is_some();
            let Some(opening) = harmless.or_else(|| candidates.next()) else { continue };
            match self.effect(&opening) {
                Effect::Allows { is_sure } if is_harmless => {
                    self.is_tested &= is_sure && !matches!(opening.remote, Remote::MissingPod(_));
                    let overrides = self.overridden(check, &opening);
                    self.openings.push(Opening { overrides, avoids_isolation, ..opening });
                    return true;
                }
                Effect::Allows { .. } => avoids_isolation |= form == Form::Kubernetes,
                Effect::Denies(_) => {}
            }
        }
        false
    }

    fn denial(&self, check: &Check<'a>) -> Denial {
        let Check { at, packet, .. } = *check;
        let (own, remote) = match at.side {
            Side::Ingress => (packet.destination, packet.source),
            Side::Egress => (packet.source, packet.destination),
        };
        Denial {
            namespace: match at.subject {
                Subject::Pod(pod) => Some(pod.name.namespace.clone()),
                Subject::Host(_) => None,
            },
            selectors: forms::selectors(self.evaluator.objects(), at),
            checkpoint: (at.side, at.stage),
            traffic: Traffic::of(check),
            remote: Remote::at(&self.addresses, remote),
            local: (at.stage != Stage::Normal).then(|| Remote::at(&self.addresses, own)),
            by: check.decided_by(),
        }
    }

    fn effect(&self, opening: &Opening) -> Effect {
        let manifest = Manifest::new(&opening.place, vec![opening], Scope::Source);
        let Some(after) = Manifest::applied(&[manifest], self.evaluator.objects()) else {
            return Effect::Denies(None);
        };
        let Some(check) = opening.probe.run(&Evaluator::new(&after)) else { return Effect::Denies(None) };
        match check.decision {
            decision if decision.allows() => Effect::Allows { is_sure: check.result == Reach::Allowed },
            _ => Effect::Denies(explicit_deny(&check)),
        }
    }

    /// An Allow also skips the later tiers. What they would do shows if it is a Pass instead.
    fn overridden(&self, check: &Check<'a>, opening: &Opening) -> Vec<DecidedBy> {
        let mut overridden = Vec::from_iter(explicit_deny(check));
        if opening.place.form != Form::Kubernetes && !opening.place.passes {
            let passing =
                Opening { place: Place { passes: true, ..opening.place.clone() }, ..opening.clone() };
            if let Effect::Denies(later) = self.effect(&passing) {
                overridden.extend(later);
                overridden.dedup();
            }
        }
        overridden
    }
}

impl Denial {
    fn opening(
        &self,
        check: &Check<'_>,
        purpose: Purpose,
        selector: &Selector,
        form: &Form,
        passes: bool,
    ) -> Opening {
        let (namespace, selector, form) = (self.namespace.clone(), selector.clone(), form.clone());
        Opening {
            place: Place { namespace, selector, side: check.at.side, form, passes },
            traffic: self.traffic,
            remote: self.remote.clone(),
            local: self.local.clone(),
            purpose,
            denied_by: self.by.clone(),
            overrides: Vec::new(),
            avoids_isolation: false,
            enforcer: None,
            probe: Probe::of(check),
        }
    }
}

fn explicit_deny(check: &Check<'_>) -> Option<DecidedBy> {
    matches!(check.decision, Decision::Rule { action: Action::Deny, .. }).then(|| check.decided_by())
}

/// One for each backend, if the packet is for a Service.
pub(in crate::policy) fn questions_to(objects: &Objects, packet: Packet) -> Vec<Question> {
    match objects.service_at(packet.destination, packet.port, packet.proto) {
        Some(service) => to_backends(objects, service, packet),
        None => vec![packet.into()],
    }
}

fn to_backends(objects: &Objects, service: &Service, packet: Packet) -> Vec<Question> {
    let is_called = |port: &&ServicePort| {
        port.protocol.0 == packet.proto && (port.port == packet.port || port.node_port == Some(packet.port))
    };
    let backends =
        service.ports.iter().filter(is_called).flat_map(|port| objects.endpoints(&service.name, port));
    let usable =
        backends.filter(|backend| backend.ready && backend.address.is_ipv6() == packet.source.is_ipv6());
    let questions = usable.take(MAX_BACKENDS).map(|backend| Question {
        packet: Packet { destination: backend.address, port: backend.port, ..packet },
        service: Some(SocketAddr::new(packet.destination, packet.port)),
    });
    questions.collect()
}

fn advice(check: &Check<'_>) -> String {
    let (traffic, at) = (Traffic::of(check), check.at);
    match check.decision {
        Decision::EndpointToHost(_) => crate::policy::calico::ENDPOINT_TO_HOST_ADVICE.to_owned(),
        Decision::Rule { policy, number, .. } => format!(
            "No separate policy can override this Deny without changing other flows. If the flow should pass, \
             allow {traffic} before {} rule {number} of the {}.",
            at.side, policy.id
        ),
        _ if !traffic.suits_kubernetes() && at.host_endpoint().is_none() => format!(
            "A NetworkPolicy can't name {traffic}: only a rule without ports allows it, and that rule allows every \
             other protocol too."
        ),
        _ => format!(
            "Allow {traffic} in one of the policies on {at}. A new policy would also isolate other endpoints that \
             have the same labels."
        ),
    }
}
