//! `podpath explain`.

use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};

use super::Exit;
use crate::inputs::{node_named, read_nodes, read_objects};
use crate::render::{self, FixScope, Printer, Terminal};
use podpath_analysis::Command;
use podpath_analysis::diagnose::{self, Question};
use podpath_analysis::doctor::Facts;
use podpath_analysis::kubernetes::Objects;
use podpath_analysis::policy::PolicyFix;
use podpath_netfilter::{Decision, Ruleset, SavedFile, Tracking, parse_routes};
use podpath_recording::{CtState, Dump, DumpSource, Mark, Proto, Section, Snapshot};

/// Say what saved firewall rules do with a packet; needs no root and no trace
#[derive(clap::Args)]
pub struct Args {
    /// What `iptables-save`, `iptables -S`, `iptables -nvL` or `nft list ruleset` printed; - is standard input
    #[arg(long, value_name = "FILE", required_unless_present = "bundle", num_args = 1..)]
    ruleset: Vec<PathBuf>,

    /// A support bundle, as a folder or an archive, for the rules, routes and objects
    #[arg(long, value_name = "BUNDLE", num_args = 1.., conflicts_with_all = ["ruleset", "routes"])]
    bundle: Vec<PathBuf>,

    /// The node to ask about, where the bundles have several
    #[arg(long, value_name = "NAME", requires = "bundle", conflicts_with = "ruleset")]
    node: Option<String>,

    /// What `ipset save` or `ipset list` printed
    #[arg(long, value_name = "FILE")]
    ipsets: Vec<PathBuf>,

    /// What `ip route` printed, or better `ip route show table all`, and `ip rule`; gives the devices
    #[arg(long, value_name = "FILE")]
    routes: Vec<PathBuf>,

    /// What `kubectl get -A -o yaml` or `-o json` printed, for names and policies
    #[arg(long, value_name = "FILE")]
    objects: Vec<PathBuf>,

    /// The packet's source; IPv6 with a port is [ADDR]:PORT
    #[arg(long, value_name = "ADDR[:PORT]", value_parser = endpoint)]
    from: (IpAddr, Option<u16>),

    /// The packet's destination, before any NAT on this node
    #[arg(long, value_name = "ADDR[:PORT]", value_parser = endpoint)]
    to: (IpAddr, Option<u16>),

    /// tcp, udp, sctp, icmp (an echo request), or a protocol's number
    #[arg(long, value_parser = proto, default_value = "tcp")]
    proto: Proto,

    /// The device that receives it; without --out, the packet is for the node
    #[arg(long = "in", value_name = "DEVICE", value_parser = device)]
    input: Option<String>,

    /// The device that sends it; without --in, the node sends the packet
    #[arg(long = "out", value_name = "DEVICE", value_parser = device)]
    out: Option<String>,

    /// Its conntrack state
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    state: State,

    /// Its mark before any rule runs
    #[arg(long, value_name = "N", value_parser = mark, default_value = "0")]
    mark: Mark,

    /// The output's format
    #[arg(short, long, value_enum, value_name = "FORMAT", default_value_t)]
    output: Format,

    /// Which sources the NetworkPolicy of `-o fix` allows
    #[arg(long, value_enum, value_name = "SCOPE", default_value_t)]
    fix_scope: FixScope,

    /// Show every rule that matched, and every candidate
    #[arg(short, long)]
    verbose: bool,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum State {
    #[default]
    New,
    Established,
    Related,
    Invalid,
    Untracked,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    /// The result, the rule and the fix, for a person
    #[default]
    Text,
    /// One object, with every step
    Json,
    /// The NetworkPolicy that allows the packet, for `kubectl apply -f -`
    Fix,
}

pub fn run(args: Args) -> anyhow::Result<Exit> {
    let ipv6 = args.to.0.is_ipv6();
    ensure!(
        args.from.0.is_ipv6() == ipv6,
        "one of --from and --to is IPv4 and the other IPv6; use one family"
    );
    let has_port = args.from.1.or(args.to.1).is_some();
    ensure!(args.proto.has_ports() || !has_port, "protocol {} has no ports; leave the port out", args.proto);

    let SavedNode { ruleset, routes, objects, premises } =
        if args.bundle.is_empty() { of_files(&args, ipv6)? } else { of_bundle(&args)? };
    let question = Question {
        proto: if args.proto.is_icmp() && ipv6 { Proto::ICMPV6 } else { args.proto },
        from: args.from,
        to: args.to,
        input: args.input.as_deref(),
        output: args.out.as_deref(),
        tracking: args.state.into(),
        mark: args.mark,
        routes: routes.as_deref(),
    };
    let mut explanation = diagnose::explain(&ruleset, &question, &objects);
    explanation.premises.extend(premises);

    let mut out = render::stdout();
    match args.output {
        Format::Text => {
            let command = matches!(explanation.policy_fix, Some(PolicyFix::Openings(_))).then(fix_command);
            let mut printer = Printer::new(out, Terminal::detect());
            render::explain::write(&explanation, args.verbose, command.as_ref(), &mut printer)?;
        }
        Format::Json => render::json(&explanation, out)?,
        Format::Fix => {
            let manifests = render::explain::fix_manifests(&explanation, &objects, args.fix_scope)?;
            out.write_all(manifests.as_bytes())?;
            out.flush()?;
            if !manifests.is_empty() {
                return Ok(Exit::NoFault);
            }
        }
    }
    Ok(match explanation.result {
        Decision::Accept => Exit::NoFault,
        Decision::Drop | Decision::Reject => Exit::Fault,
        Decision::Unknown => Exit::Inconclusive,
    })
}

struct SavedNode {
    ruleset: Ruleset,
    routes: Option<Arc<Snapshot>>,
    objects: Objects,
    /// What was assumed in reading a bundle.
    premises: Vec<String>,
}

fn of_files(args: &Args, ipv6: bool) -> anyhow::Result<SavedNode> {
    let files = args.ruleset.iter().chain(&args.ipsets).map(|path| SavedFile::read(path));
    Ok(SavedNode {
        ruleset: Ruleset::from_saved(&files.collect::<anyhow::Result<Vec<_>>>()?, ipv6)?,
        routes: (!args.routes.is_empty()).then(|| routes(&args.routes, ipv6)).transpose()?.map(Arc::new),
        objects: read_objects(&args.objects)?,
        premises: Vec::new(),
    })
}

fn of_bundle(args: &Args) -> anyhow::Result<SavedNode> {
    let (nodes, objects) = read_nodes(&args.bundle, &args.objects)?;
    let Facts { node, snapshot, bundle, .. } = node_named(nodes, args.node.as_deref(), &objects)?;
    let mut firewall = snapshot.firewall.clone().with_context(|| {
        format!("the bundle has no rules of {node}; save the output of `iptables-save` and `nft list ruleset` there")
    })?;
    for path in &args.ipsets {
        firewall.dumps.push(Dump { source: DumpSource::Ipset, text: SavedFile::read(path)?.text.into() });
    }
    Ok(SavedNode {
        ruleset: Ruleset::from_firewall(&firewall),
        routes: snapshot.has(Section::Routes).then_some(snapshot),
        objects,
        premises: bundle.into_iter().flat_map(|it| it.premises).collect(),
    })
}

fn routes(paths: &[PathBuf], ipv6: bool) -> anyhow::Result<Snapshot> {
    let files = paths.iter().map(|path| SavedFile::read(path).map(|file| (file.name, file.text)));
    let (names, texts): (Vec<String>, Vec<String>) = files.collect::<anyhow::Result<_>>()?;
    let name = names.join(" with ");
    let host = parse_routes(&texts.join("\n")).with_context(|| format!("cannot read {name}"))?;
    ensure!(
        host.routes.iter().any(|route| route.destination.addr().is_ipv6() == ipv6),
        "{name} has no route of the packet's IP version; save the output of `ip route show table all`"
    );
    Ok(host)
}

/// This command, with `-o fix`.
fn fix_command() -> Command {
    Command::apply_fix(super::arguments::without_format(), &[])
}

impl From<State> for Tracking {
    fn from(state: State) -> Self {
        match state {
            State::New => Self::State(CtState::New),
            State::Established => Self::State(CtState::Established),
            State::Related => Self::State(CtState::Related),
            State::Invalid => Self::Invalid,
            State::Untracked => Self::Untracked,
        }
    }
}

fn endpoint(word: &str) -> Result<(IpAddr, Option<u16>), &'static str> {
    let bare = word.strip_prefix('[').and_then(|word| word.strip_suffix(']')).unwrap_or(word);
    let with_port = || word.parse::<SocketAddr>().map(|end| (end.ip(), Some(end.port())));
    let end = bare.parse().map(|address| (address, None)).or_else(|_| with_port());
    end.map_err(|_| "give one address, as in 10.42.0.7, 10.42.0.7:443 or [fd00::7]:443; no name or range")
}

fn proto(word: &str) -> Result<Proto, &'static str> {
    Ok(match word.to_ascii_lowercase().as_str() {
        "tcp" => Proto::TCP,
        "udp" => Proto::UDP,
        "sctp" => Proto::SCTP,
        "icmp" | "icmpv6" => Proto::ICMP,
        "ipip" => Proto::IPIP,
        number => Proto(number.parse().map_err(|_| "give tcp, udp, sctp, icmp, or a number up to 255")?),
    })
}

fn device(word: &str) -> Result<String, &'static str> {
    // `ip link` prints a veth as NAME@PEER.
    let name = word.split_once('@').map_or(word, |(name, _)| name);
    let is_name = (1..16).contains(&name.len()) && !name.contains(['+', '*', '/', ' ']);
    is_name.then(|| name.to_owned()).ok_or("give one device's name, of at most 15 bytes and with no wildcard")
}

fn mark(word: &str) -> Result<Mark, &'static str> {
    let value = word.strip_prefix("0x").map_or_else(|| word.parse(), |hex| u32::from_str_radix(hex, 16));
    value.map(Mark).map_err(|_| "give a number of 32 bits, as in 0x4000")
}
