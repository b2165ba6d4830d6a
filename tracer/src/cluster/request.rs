//! The flags of `podpath check`: what to check, and how to reach the cluster and its nodes.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{NonEmptyStringValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};

use super::target::{self, Source, Target};
use podpath_analysis::diagnose::check::Expect;
use podpath_recording::Proto;

const MAX_DURATION: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(Clone, Debug, clap::Args)]
pub struct Request {
    /// metrics, dns, cluster, pod/NS/NAME[:PORT], svc/NS/NAME[:PORT], apiservice/NAME, webhook/NAME,
    /// node/NAME:PORT or ADDR:PORT
    pub(super) target: Target,

    /// Connect from apiserver, node/NAME or pod/NS/NAME [default: the target's real clients]
    #[arg(long, value_name = "CLIENT")]
    pub(super) from: Vec<Source>,

    /// Only the ports of this protocol [default: those declared, or else tcp]
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(["tcp", "udp"]).map(proto))]
    pub(super) proto: Option<Proto>,

    /// What makes the check pass
    #[arg(long, value_name = "WHAT", default_value_t, value_parser = expect())]
    pub expect: Expect,

    /// Send nothing, and watch the real traffic to the target
    #[arg(long)]
    pub(super) passive: bool,

    /// How long --passive watches; Ctrl-C ends it sooner, with a report
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration, requires = "passive")]
    pub(super) duration: Duration,

    /// Use every node and endpoint, instead of a sample
    #[arg(long)]
    pub(super) all_nodes: bool,

    /// The name to ask the cluster's DNS for [default: kubernetes.default.svc.DOMAIN]
    #[arg(long, value_name = "NAME", value_parser = dns_name)]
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

    /// A podpath binary of this version, for nodes of another architecture
    #[arg(long, value_name = "FILE")]
    pub(super) agent_binary: Vec<PathBuf>,

    /// Give up on a node when one step there takes this long; a third of it for exec and a NotReady node
    #[arg(long, value_name = "TIME", default_value = "45s", value_parser = duration)]
    pub(super) node_timeout: Duration,
}

impl Request {
    /// How long the nodes only watch.
    pub(super) fn watch(&self) -> Duration {
        if self.passive { self.duration } else { Duration::ZERO }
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

fn dns_name(text: &str) -> Result<String, String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let fits = name.len() <= 253 && name.split('.').all(|label| (1..=63).contains(&label.len()));
    let plain = name.bytes().all(|byte| byte.is_ascii_graphic());
    if fits && plain {
        Ok(name.to_owned())
    } else {
        Err("give a name such as web.shop.svc.cluster.local".into())
    }
}
