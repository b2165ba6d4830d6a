//! One program's rules in two backends at once. It updates only one, and a packet must pass both.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::service_rules::Mode;
use super::{Cluster, Conflict, Controller, Kind, Member, ServiceView, inferred};
use crate::diagnose::Cause;
use crate::{Command, Fix, Location, prose};
use podpath_netfilter::Backend;
use podpath_recording::{Dump, DumpSource, Firewall};

/// Every chain that Felix declares, and every rule that it writes.
const CALICO_LINES: &str = "(:|-A )cali-|\"cali:";
const KUBE_PROXY_LINES: &str = "KUBE-(SERVICES|NODEPORTS|EXT|SVC-|SVL-|SEP-|FW-|XLB-)";
const POLICY_PREFIX: &str = "knp.default.";

fn backend_of(source: DumpSource) -> Option<Backend> {
    match source {
        DumpSource::IptablesLegacy | DumpSource::Ip6tablesLegacy => Some(Backend::IptablesLegacy),
        DumpSource::IptablesNft | DumpSource::Ip6tablesNft => Some(Backend::IptablesNft),
        DumpSource::Nftables => Some(Backend::Nftables),
        DumpSource::Ipset => None,
    }
}

/// The rules as they would be if that backend had none.
pub fn without_backend(firewall: &Firewall, backend: Backend) -> Firewall {
    let dumps = firewall.dumps.iter().filter(|dump| backend_of(dump.source) != Some(backend));
    Firewall { dumps: dumps.cloned().collect(), unread: firewall.unread.clone() }
}

impl<'a> Member<'a> {
    fn dumps(&self) -> impl Iterator<Item = &'a Dump> + use<'a> {
        self.state.firewall.iter().flat_map(|firewall| &firewall.dumps)
    }

    /// The backends in which packets reach Calico's rules, each with its dumps.
    fn calico_backends(&self) -> BTreeMap<Backend, Vec<&'a Dump>> {
        let has_rules = |dump: &&Dump| match dump.source {
            DumpSource::Nftables => {
                ["table ip calico {", "table ip6 calico {"].iter().any(|it| dump.text.contains(it))
            }
            _ => dump.text.contains(" -j cali-FORWARD"),
        };
        let mut backends: BTreeMap<Backend, Vec<&Dump>> = BTreeMap::new();
        for (backend, dump) in
            self.dumps().filter(has_rules).filter_map(|it| Some((backend_of(it.source)?, it)))
        {
            backends.entry(backend).or_default().push(dump);
        }
        backends
    }
}

fn words<'t>(dumps: &[&'t Dump]) -> impl Iterator<Item = &'t str> {
    dumps.iter().flat_map(|dump| dump.text.lines()).flat_map(|line| line.split([' ', '\t', '"', ',']))
}

/// The one with the highest count, if it is alone.
fn most<T>(counts: impl Iterator<Item = (T, usize)>) -> Option<T> {
    let mut counts: Vec<_> = counts.collect();
    counts.sort_by_key(|&(_, count)| count);
    let (highest, count) = counts.pop()?;
    counts.last().is_some_and(|&(_, next)| next < count).then_some(highest)
}

impl Cluster<'_> {
    pub fn leftover_calico_rules(&self, member: &Member<'_>) -> Option<Conflict> {
        let modes: Vec<Mode> = member.calico_backends().into_keys().map(Mode::Rules).collect();
        let stale = || self.stale_calico_backend(member).map(Mode::Rules);
        (modes.len() > 1).then(|| self.leftover(member, Controller::Calico, &modes, stale()))
    }

    /// The backend whose rules agree least with the node's pods and the cluster's policies.
    pub fn stale_calico_backend(&self, member: &Member<'_>) -> Option<Backend> {
        let backends = Some(member.calico_backends()).filter(|backends| backends.len() > 1)?;
        let policies: BTreeMap<Backend, _> =
            backends.iter().map(|(&backend, dumps)| (backend, policies_in(dumps))).collect();
        let known: BTreeSet<&String> = policies.values().flatten().collect();
        let listed: BTreeSet<String> =
            self.objects.policies().map(|policy| policy.name.to_string()).collect();
        let wrong_policies = |own: &BTreeSet<String>| match self.objects.pods().next() {
            Some(_) => known.iter().filter(|&&name| own.contains(name) != listed.contains(name)).count(),
            None => 0,
        };
        let errors = backends.iter().map(|(backend, dumps)| {
            (*backend, wrong_veths(member, dumps) + wrong_policies(&policies[backend]))
        });
        most(errors)
    }

    pub fn leftover_service_rules(
        &self,
        member: &Member<'_>,
        is_gone: &dyn Fn(IpAddr) -> bool,
    ) -> Option<Conflict> {
        let rules = member.service_rules();
        if rules.0.len() < 2 {
            return None;
        }
        let frontends: BTreeSet<_> =
            rules.ports().map(|(frontend, _)| frontend).filter(|it| !it.is_node_port()).collect();
        let views: Vec<_> =
            frontends.iter().map(|&it| (it, ServiceView::new(self, it, it.address.ip()))).collect();
        let errors = rules.0.iter().map(|(&mode, ports)| {
            let is_wrong = |(frontend, view): &&(_, ServiceView<'_, '_>)| match ports.get(frontend) {
                Some(port) => view.lag_of(member, port, is_gone).is_some(),
                None => self
                    .objects
                    .service_at(frontend.address.ip(), frontend.address.port(), frontend.proto)
                    .is_some(),
            };
            (mode, views.iter().filter(is_wrong).count())
        });
        Some(self.leftover(
            member,
            Controller::KubeProxy,
            &Vec::from_iter(rules.0.keys().copied()),
            most(errors),
        ))
    }

    fn leftover(
        &self,
        member: &Member<'_>,
        owner: Controller,
        modes: &[Mode],
        stale: Option<Mode>,
    ) -> Conflict {
        let (name, program) =
            (member.name, if owner == Controller::Calico { "Calico" } else { "kube-proxy" });
        let all = prose::list(&modes.iter().map(ToString::to_string).collect::<Vec<_>>(), usize::MAX);
        let mut what = format!("{program} has rules in both {all} on {name}");
        what.extend(stale.map(|stale| format!(", and those in {stale} are out of date")));
        let advice = match stale {
            Some(stale) => format!(
                "Check in {program}'s log that it no longer uses {stale}. Then remove its rules there, or reboot {name}."
            ),
            None => format!(
                "Reboot {name}, or find in {program}'s log which backend it uses, and remove its rules from the other."
            ),
        };
        let removals = stale.into_iter().flat_map(|stale| removal(member, owner, stale));
        let fix = removals
            .fold(Fix::advice(advice), |fix, command| fix.with_command(Location::node(name), command));
        let finding = inferred(Cause::LeftoverRules, what)
            .because(format!(
                "{program} has changed its backend and left the old rules behind. It updates only the new ones, and the kernel \
                 applies both, so a restart does not help."
            ))
            .fix(fix);
        Conflict::new(Kind::LeftoverRules, member, finding)
    }
}

/// How many pods have no chain, and how many chains have no pod.
fn wrong_veths(member: &Member<'_>, dumps: &[&Dump]) -> usize {
    let chains: BTreeSet<&str> =
        words(dumps).filter_map(|word| Some(word.split_once("cali-tw-")?.1)).collect();
    let veths = member.state.links.iter().filter(|link| link.to_pod && link.name.starts_with("cali"));
    chains.symmetric_difference(&veths.map(|link| link.name.as_str()).collect()).count()
}

/// The NetworkPolicies that the rules' comments name, as `namespace/name`.
fn policies_in(dumps: &[&Dump]) -> BTreeSet<String> {
    let words: Vec<&str> = words(dumps).collect();
    let policy = |pair: &[&str]| match pair[0] {
        "KubernetesNetworkPolicy" => Some(pair[1].to_owned()),
        "Policy" => pair[1].contains(POLICY_PREFIX).then(|| pair[1].replacen(POLICY_PREFIX, "", 1)),
        _ => None,
    };
    words.windows(2).filter_map(policy).collect()
}

/// The commands that remove the program's rules from one backend, and leave all others there.
fn removal(member: &Member<'_>, owner: Controller, mode: Mode) -> Vec<Command> {
    let (table, lines, chain) = match owner {
        Controller::Calico => ("calico", CALICO_LINES, ":cali-FORWARD"),
        _ => ("kube-proxy", KUBE_PROXY_LINES, ":KUBE-SERVICES"),
    };
    let Mode::Rules(backend) = mode else {
        return vec![Command::new(["ip", "link", "delete", "kube-ipvs0"])];
    };
    let mut commands = Vec::new();
    for dump in member.dumps().filter(|dump| backend_of(dump.source) == Some(backend)) {
        let program = match dump.source {
            DumpSource::Nftables => {
                let families = ["ip", "ip6"]
                    .into_iter()
                    .filter(|it| dump.text.contains(&format!("table {it} {table} {{")));
                commands
                    .extend(families.map(|family| Command::new(["nft", "delete", "table", family, table])));
                continue;
            }
            _ if !dump.text.contains(chain) => continue,
            DumpSource::Ip6tablesLegacy | DumpSource::Ip6tablesNft => {
                backend.to_string().replacen("ip", "ip6", 1)
            }
            _ => backend.to_string(),
        };
        let kept = Command::new([format!("{program}-save")]).pipe(Command::new(["grep", "-vE", lines]));
        commands.push(kept.pipe(Command::new([format!("{program}-restore")])));
    }
    commands
}
