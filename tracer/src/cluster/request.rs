//! The flags of `podpath check`: what to check, and how to reach the cluster and its nodes.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use clap::builder::{NonEmptyStringValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::target::{self, Source, Target};
use podpath_analysis::diagnose::check::Expect;
use podpath_recording::Proto;

const MAX_DURATION: Duration = Duration::from_secs(7 * 24 * 3600);

const MAX_COUNT: i64 = 1000;
const MAX_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_WATCH: Duration = Duration::from_secs(30);
/// It outlasts two retransmissions, and the kernel's 3 s of neighbour resolution.
const DEFAULT_TIMEOUT: &str = "3300ms";

#[derive(Clone, Debug, clap::Args)]
pub struct Request {
    /// metrics, dns, cluster, svc/NS/NAME[:PORT], {pod,deploy,sts,ds}/NS/NAME[:PORT], ns/NAME, ingress/NS/NAME,
    /// apiservice/NAME, webhook/NAME, node/NAME:PORT, HOST:PORT or a URL [default: watch what the --from pods call]
    #[arg(required_unless_present = "from")]
    pub(super) target: Option<Target>,

    /// Connect from apiserver, here (this machine), node/NAME, {pod,deploy,sts,ds}/NS/NAME or ns/NAME
    /// [default: the target's real clients]
    #[arg(long, value_name = "CLIENT")]
    pub(super) from: Vec<Source>,

    /// Only the ports of this protocol [default: those declared, or else tcp]
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(["tcp", "udp"]).map(proto))]
    pub(super) proto: Option<Proto>,

    /// What makes the check pass
    #[arg(long, value_name = "WHAT", default_value_t, value_parser = expect())]
    pub expect: Expect,

    /// Fail unless the target answers with this HTTP status [default for a URL: any below 500]
    #[arg(long, value_name = "STATUS", value_parser = clap::value_parser!(u16).range(200..600), conflicts_with = "passive")]
    pub(super) expect_status: Option<u16>,

    /// The authorities that the target's real clients trust, in PEM
    #[arg(long, value_name = "FILE", value_parser = certificates, conflicts_with = "insecure")]
    pub(super) cacert: Option<String>,

    /// The real clients verify no certificate
    #[arg(short = 'k', long)]
    pub(super) insecure: bool,

    /// Make each connection this often, and give its loss and percentiles
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=MAX_COUNT), conflicts_with = "passive")]
    pub(super) count: u32,

    /// The time between the repeats of --count
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = short_duration, requires = "count")]
    pub(super) interval: Duration,

    /// How long each step of a connection may take
    #[arg(long, value_name = "TIME", default_value = DEFAULT_TIMEOUT, value_parser = short_duration)]
    pub(super) timeout: Duration,

    /// Send nothing, and watch the real traffic to the target
    #[arg(long)]
    pub(super) passive: bool,

    /// How long to watch, with --passive or without a target; Ctrl-C ends it sooner, with a report [default: 30s]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,

    /// Use every node and endpoint, instead of a sample
    #[arg(long)]
    pub(super) all_nodes: bool,

    /// The name to ask the cluster's DNS for [default: kubernetes.default.svc.DOMAIN]
    #[arg(long, value_name = "NAME", value_parser = target::dns_name)]
    pub(super) dns_name: Option<String>,
}

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "How to reach the nodes (default: a pod on each, and exec)")]
pub struct Access {
    /// The kubeconfig [default: $KUBECONFIG, ~/.kube/config, or RKE2's own]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,

    /// The namespace for podpath's own pods; it must allow privileged pods
    #[arg(short, long, value_name = "NAME", default_value = "kube-system", value_parser = target::name)]
    pub(super) namespace: String,

    /// Run this image of podpath, which needs no exec and no port 10250
    #[arg(long, conflicts_with_all = ["ssh", "shell_image", "agent_binary"], value_parser = NonEmptyStringValueParser::new())]
    pub(super) image: Option<String>,

    /// Copy podpath into this image, which must have a shell [default: a system image that is on the node]
    #[arg(long, value_name = "IMAGE", conflicts_with = "ssh", value_parser = NonEmptyStringValueParser::new())]
    pub(super) shell_image: Option<String>,

    /// Use this node over ssh, as root or through sudo; needs no API server
    #[arg(long, value_name = "HOST", value_parser = NonEmptyStringValueParser::new())]
    pub(super) ssh: Vec<String>,

    /// Send this podpath-agent or podpath, of this version, to the nodes of its architecture [default: the agents
    /// beside podpath]
    #[arg(long, value_name = "FILE")]
    pub(super) agent_binary: Vec<PathBuf>,

    /// Give up on a node when one step there takes this long; a third of it for exec and a NotReady node
    #[arg(long, value_name = "TIME", default_value = "45s", value_parser = duration)]
    pub(super) node_timeout: Duration,
}

impl Request {
    /// Refuses the flags that contradict the target.
    pub(super) fn validate(&self) -> anyhow::Result<()> {
        ensure!(
            self.duration.is_none() || self.watch().is_some(),
            "--duration needs --passive; to repeat a connection, use --count"
        );
        let is_from_here = self.from.contains(&Source::Here);
        let Some(target) = &self.target else {
            let are_pods = self.from.iter().all(|source| matches!(source, Source::Pods(_)));
            ensure!(
                are_pods,
                "name a target; without one, podpath can watch only pods, as with --from pod/NS/NAME"
            );
            ensure!(
                self.expect_status.is_none() && self.count == 1,
                "--expect-status and --count need a target"
            );
            return Ok(());
        };
        ensure!(!(is_from_here && self.passive), "--passive sends nothing, so leave --from here out");
        if matches!(
            target,
            Target::Metrics | Target::Dns | Target::Cluster | Target::ApiService(_) | Target::Webhook(_)
        ) {
            ensure!(!is_from_here, "only the cluster itself calls {target}, so leave --from here out");
            ensure!(
                self.expect_status.is_none(),
                "--expect-status needs a URL, a Service, a workload or an address"
            );
            ensure!(
                self.cacert.is_none(),
                "podpath reads the authorities for {target} from the cluster; leave --cacert out"
            );
        }
        let needs_tcp = self.expect_status.is_some() || matches!(target, Target::Url(_) | Target::Ingress(_));
        ensure!(!(needs_tcp && self.proto == Some(Proto::UDP)), "HTTP needs TCP, so leave --proto udp out");
        Ok(())
    }

    /// How long the nodes watch the real traffic, if they do.
    pub(super) fn watch(&self) -> Option<Duration> {
        (self.passive || self.target.is_none()).then(|| self.duration.unwrap_or(DEFAULT_WATCH))
    }

    /// What watching and repeating may add to a run.
    pub(super) fn extra_time(&self) -> Duration {
        self.watch().unwrap_or_default() + (self.interval + 5 * self.timeout) * self.count
    }
}

fn expect() -> impl TypedValueParser<Value = Expect> {
    let values = Expect::ALL.map(|expect| PossibleValue::new(expect.name()).help(expect.help()));
    PossibleValuesParser::new(values).try_map(|name| name.parse::<Expect>())
}

fn proto(name: String) -> Proto {
    if name.eq_ignore_ascii_case("udp") { Proto::UDP } else { Proto::TCP }
}

fn duration(text: &str) -> Result<Duration, String> {
    let duration = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    let usable = duration.ok().filter(|duration| !duration.is_zero() && *duration <= MAX_DURATION);
    usable.ok_or_else(|| "give a time such as 30s, 10m or 2h, up to a week".into())
}

fn short_duration(text: &str) -> Result<Duration, String> {
    duration(text)
        .ok()
        .filter(|&time| time <= MAX_TIMEOUT)
        .ok_or_else(|| "give a time such as 500ms or 10s, up to a minute".into())
}

fn certificates(path: &str) -> Result<String, String> {
    let pem = podpath_netfilter::read_saved(path.as_ref()).map_err(|error| format!("{error:#}"))?;
    let has_one = CertificateDer::pem_slice_iter(pem.as_bytes()).any(|certificate| certificate.is_ok());
    has_one
        .then_some(())
        .ok_or("it holds no certificate in PEM, which begins with -----BEGIN CERTIFICATE-----")?;
    // The file may hold a key too, and this goes to the nodes.
    let blocks = pem
        .split_inclusive("-----END CERTIFICATE-----")
        .filter_map(|part| part.get(part.find("-----BEGIN CERTIFICATE-----")?..));
    Ok(blocks.collect::<Vec<_>>().join("\n") + "\n")
}
