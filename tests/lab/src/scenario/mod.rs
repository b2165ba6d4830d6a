//! A scenario reads as: this cluster, this fault, these clients, these verdicts.
//!
//! Steps run in order, and the traces start before the first flow. Any text may hold a placeholder such as
//! `<web>` or `<node-a.tunnel>`, so that one scenario serves for other addresses, protocols and wirings.

mod fix;
mod flow;
mod judge;
mod needs;
mod network;
mod placeholder;
mod plan;
mod remedy;
mod stage;
mod suite;
mod trial;

use std::io;
use std::net::TcpStream;
use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;

pub use self::flow::{Flow, from};
use self::needs::Need;
pub use self::plan::{A, B, C, CLIENT, Plan, STRANGER, WEB};
pub use self::stage::Stage;
pub use self::suite::Suite;
pub use self::trial::{Trial, TrialResult};
pub use crate::released::Finding;
use crate::{Backend, Calico, Cluster, Family, Protocol, Proxy, Serve, Server, Wiring, policy};

type Act = Arc<dyn Fn(&mut Stage) -> Result<()> + Send + Sync>;
type ReportCheck = fn(&Value, &Stage) -> Result<()>;

#[derive(Clone)]
enum Step {
    Act(Act),
    StartTraces,
    /// They run side by side, so that their timeouts overlap.
    Flows(Vec<Flow>),
}

/// The same scenario on another kind of traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    Udp,
    Ipv6,
    Service,
}

#[derive(Clone)]
pub struct Scenario {
    pub name: String,
    pub about: String,
    /// The file that it comes from, by which it can be selected too.
    pub group: &'static str,
    /// It is in the short set for slow machines.
    pub core: bool,
    pub plan: Plan,
    steps: Vec<Step>,
    needs: Vec<Need>,
    machine_wide: bool,
    has_wire: bool,
    /// Without these, the ports of the flows.
    selectors: Option<Vec<String>>,
    unrecorded: Vec<&'static str>,
    printed: Vec<String>,
    report_checks: Vec<ReportCheck>,
    needs_objects: bool,
    tries_fix: bool,
    still_blocked: Vec<Flow>,
    remedy: Option<Act>,
    failing_checks: Option<&'static [&'static str]>,
}

impl Scenario {
    /// On the usual cluster, which [`Plan`] describes.
    pub fn new(name: &str, about: &str) -> Self {
        Self {
            name: name.into(),
            about: about.into(),
            group: "",
            core: false,
            plan: Plan::default(),
            steps: Vec::new(),
            needs: Vec::new(),
            machine_wide: false,
            has_wire: true,
            selectors: None,
            unrecorded: Vec::new(),
            printed: Vec::new(),
            report_checks: Vec::new(),
            needs_objects: false,
            tries_fix: true,
            still_blocked: Vec::new(),
            remedy: None,
            failing_checks: None,
        }
    }

    pub fn core(self) -> Self {
        Self { core: true, ..self }
    }

    pub(crate) fn in_group(self, group: &'static str) -> Self {
        Self { group, ..self }
    }

    /// A copy to vary, named `NAME-SUFFIX`.
    pub fn also(&self, suffix: &str) -> Self {
        Self { name: format!("{}-{suffix}", self.name), core: false, ..self.clone() }
    }

    /// This scenario, and then one for each variant.
    pub fn and(self, variants: &[Variant]) -> Vec<Self> {
        let vary = |variant: &Variant| match variant {
            Variant::Udp => self.also("udp").over_udp(),
            Variant::Ipv6 => self.also("ipv6").over_ipv6(),
            Variant::Service => self.also("service").behind_service(),
        };
        [self.clone()].into_iter().chain(variants.iter().map(vary)).collect()
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }
}

/// What is built.
impl Scenario {
    pub fn over_udp(self) -> Self {
        self.with(|it| it.plan.protocol = Protocol::Udp)
    }

    /// On a dual-stack cluster.
    pub fn over_ipv6(self) -> Self {
        self.dual_stack().with(|it| it.plan.family = Family::V6)
    }

    pub fn dual_stack(self) -> Self {
        self.with(|it| it.plan.empty.dual_stack = true)
    }

    pub fn behind_service(self) -> Self {
        self.with(|it| it.plan.through_service = true)
    }

    /// The Service's port, and the one on which [`WEB`] listens.
    pub fn ports(self, service_port: u16, port: u16) -> Self {
        self.with(|it| (it.plan.service_port, it.plan.port) = (service_port, port))
    }

    /// How [`WEB`] treats its port, if it listens at all.
    pub fn web(self, serve: Option<Serve>) -> Self {
        self.with(|it| it.plan.web = serve)
    }

    pub fn wiring(self, wiring: Wiring) -> Self {
        self.with(|it| it.plan.empty.wiring = wiring)
    }

    pub fn calico(self, release: Calico) -> Self {
        self.with(|it| it.plan.empty.calico = release)
    }

    /// Without this, a scenario takes whichever iptables the machine has.
    pub fn backend(self, backend: Backend) -> Self {
        self.with(|it| it.plan.backend = Some(backend))
    }

    pub fn proxy(self, proxy: Proxy) -> Self {
        self.with(|it| it.plan.empty.proxy = proxy)
    }

    /// In place of the usual nodes, pods and Service.
    pub fn cluster(self, populate: fn(Cluster, &Plan) -> Cluster) -> Self {
        self.web(None).with(|it| it.plan.populate = populate)
    }

    /// Adds to the cluster, or changes it, before it is built.
    pub fn edit(self, edit: impl Fn(Cluster) -> Cluster + Send + Sync + 'static) -> Self {
        self.with(|it| it.plan.edits.push(Arc::new(edit)))
    }

    /// Gives every Service this node port.
    pub fn node_port(self, port: u16) -> Self {
        self.edit(move |mut cluster| {
            cluster.services = cluster.services.into_iter().map(|it| it.node_port(port)).collect();
            cluster
        })
    }

    /// Adds the node [`C`].
    pub fn third_node(self) -> Self {
        self.edit(|cluster| cluster.node(C))
    }

    pub fn policy(self, name: &str, spec: Value) -> Self {
        self.with(|it| it.plan.policies.push(policy::new(name, spec)))
    }

    /// Adds one of Calico's objects, or a policy of an admin kind.
    pub fn object(self, object: Value) -> Self {
        self.with(|it| it.plan.policies.push(object))
    }

    /// It is skipped where `probe`, a script as for [`run`](Self::run), fails in an empty namespace.
    pub fn needs(self, what: &str, probe: &str) -> Self {
        self.with(|it| it.needs.push(Need::probe(what, probe)))
    }

    /// It changes the whole machine, so it runs only in a disposable VM, and alone.
    pub fn machine_wide(self) -> Self {
        Self { machine_wide: true, ..self }
    }
}

/// What happens.
impl Scenario {
    pub fn step(self, act: impl Fn(&mut Stage) -> Result<()> + Send + Sync + 'static) -> Self {
        self.with(|it| it.steps.push(Step::Act(Arc::new(act))))
    }

    /// Runs a script on a node, in a pod or in the fabric: see [`Netns::run`](crate::Netns::run).
    pub fn run(self, place: &'static str, script: impl Into<String>) -> Self {
        let script = script.into();
        self.step(move |stage| stage.run(place, &script).map(drop))
    }

    pub fn serve(self, place: &'static str, serve: Serve, port: u16) -> Self {
        self.step(move |stage| stage.serve(place, serve, port))
    }

    /// A TCP server that gives each connection to `handle`, on this port or else on the scenario's.
    pub fn serve_streams(
        self,
        place: &'static str,
        port: Option<u16>,
        handle: fn(TcpStream) -> io::Result<()>,
    ) -> Self {
        self.step(move |stage| {
            let address = stage.lab.any_address(port.unwrap_or(stage.plan.port));
            stage.hold(Server::for_streams(stage.lab.at(place)?, address, handle)?);
            Ok(())
        })
    }

    /// A UDP server on the scenario's port, which sends back what `answer` returns.
    pub fn serve_datagrams(self, place: &'static str, answer: fn(&[u8]) -> Option<Vec<u8>>) -> Self {
        self.step(move |stage| {
            let address = stage.lab.any_address(stage.plan.port);
            stage.hold(Server::for_datagrams(stage.lab.at(place)?, address, answer)?);
            Ok(())
        })
    }

    /// Traffic that must be answered, and that podpath is not asked about. It goes before the traces start.
    pub fn warm_up(self, flow: Flow) -> Self {
        self.step(move |stage| flow.expect_answer(stage))
    }

    /// Starts the traces here, and not at the first flow.
    pub fn start_traces(mut self) -> Self {
        if !self.steps.iter().any(|step| matches!(step, Step::StartTraces)) {
            self.steps.push(Step::StartTraces);
        }
        self
    }

    pub fn flow(self, flow: Flow) -> Self {
        self.start_traces().with(|it| match it.steps.last_mut() {
            Some(Step::Flows(flows)) => flows.push(flow),
            _ => it.steps.push(Step::Flows(vec![flow])),
        })
    }

    /// The arguments of `podpath trace`, in place of a `--port` for each flow.
    pub fn trace(self, arguments: &str) -> Self {
        Self { selectors: Some(arguments.split_whitespace().map(Into::into).collect()), ..self }
    }

    pub fn unrecorded(self, node: &'static str) -> Self {
        self.with(|it| it.unrecorded.push(node))
    }
}

/// What is checked, beside each flow's verdict.
impl Scenario {
    /// The text report has this phrase, written as for [`Flow::says`].
    pub fn prints(self, phrase: &str) -> Self {
        self.with(|it| it.printed.push(phrase.into()))
    }

    /// The JSON report as a whole passes this check.
    pub fn reports(self, check: fn(&Value, &Stage) -> Result<()>) -> Self {
        self.with(|it| it.report_checks.push(check))
    }

    /// The verdicts cannot be had from the recordings alone.
    pub fn needs_objects(self) -> Self {
        Self { needs_objects: true, ..self }
    }

    /// The fix is not tried: the fault has gone by then, or no command on a node can fix the lab's version of it.
    pub fn skip_fix(self) -> Self {
        Self { tries_fix: false, ..self }
    }

    /// The fix is advice. Its commands are run, then `act` does what it says, and the failed flows must get through.
    pub(crate) fn remedy(self, act: impl Fn(&mut Stage) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { remedy: Some(Arc::new(act)), ..self }.skip_fix()
    }

    /// On the scenario's recordings and objects, exactly these checks of `podpath doctor` fail.
    pub(crate) fn doctor_fails(self, checks: &'static [&'static str]) -> Self {
        Self { failing_checks: Some(checks), ..self }
    }

    /// A flow that must still fail after the fix.
    pub fn still_drops(self, flow: Flow) -> Self {
        self.with(|it| it.still_blocked.push(flow))
    }

    fn flows(&self) -> impl Iterator<Item = &Flow> {
        self.steps.iter().flat_map(|step| match step {
            Step::Flows(flows) => flows.as_slice(),
            _ => &[],
        })
    }
}
