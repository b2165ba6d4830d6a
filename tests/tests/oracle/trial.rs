//! One seed's ruleset in the kernel, its packets, and the comparison of each one's trace with replay.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use podpath_netfilter::{
    Action, Backend, Decision, Ending, ObservedDrop, Query, Replay, Ruleset, SavedFile, blame,
};
use podpath_recording::{Dump, DumpSource, Firewall};

use crate::forms::{self, Form};
use crate::generator::Generator;
use crate::node::TestNode;
use crate::packet::Packet;
use crate::trace::{Hit, Trace, Tracer, WITNESS};
use crate::{Tally, iptables, nftables};

const PACKETS: usize = 20;
/// For how many of a ruleset's packets the counters are read before and after, which takes several programs.
const COUNTED: usize = 2;

pub struct OracleCase {
    generator: Generator,
    node: TestNode,
    /// The commands that dump the rules.
    dumpers: Vec<(DumpSource, String)>,
    firewall: Firewall,
    ruleset: Ruleset,
    forms: Vec<(Form, Ruleset)>,
    tracer: Tracer,
    counted: usize,
}

impl OracleCase {
    pub fn run(seed: u64, backends: &[Backend], tally: &mut Tally) -> Result<()> {
        let mut trial = Self::new(Generator::new(seed, backends.len()), backends)?;
        (0..PACKETS).try_for_each(|_| trial.connection(tally)).map_err(|error| {
            let rules: String = trial.firewall.dumps.iter().map(|dump| dump.text.printed()).collect();
            anyhow::anyhow!("{error:#}\n\nThe rules:\n{rules}")
        })
    }

    fn new(mut generator: Generator, backends: &[Backend]) -> Result<Self> {
        let node = TestNode::new(&generator)?;
        let dumpers = load(&mut generator, &node, backends)?;
        let forms = forms::read(&node, &dumpers, generator.ipv6)?;
        node.netns.feed("nft", &["-f", "-"], WITNESS)?;
        let firewall = dump(&node, &dumpers)?;
        // As a recording holds the dumps, or as a person saves them all in one file.
        let ruleset = if generator.one_in(2) {
            Ruleset::from_firewall(&firewall)
        } else {
            let texts = dumpers
                .iter()
                .zip(&firewall.dumps)
                .map(|((_, command), dump)| format!("$ {command}\n{}", dump.text));
            Ruleset::from_saved(
                &[SavedFile { name: "the dumps".into(), text: texts.collect() }],
                generator.ipv6,
            )?
        };
        let is_legacy =
            |dump: &&Dump| matches!(dump.source, DumpSource::IptablesLegacy | DumpSource::Ip6tablesLegacy);
        let legacy =
            firewall.dumps.iter().find(is_legacy).map(|dump| dump.text.printed()).unwrap_or_default();
        let tracer = node.netns.enter(|| Tracer::open(&legacy))?;
        Ok(Self { generator, node, dumpers, firewall, ruleset, forms, tracer, counted: 0 })
    }

    /// A first packet, and its answer if it leaves the node.
    fn connection(&mut self, tally: &mut Tally) -> Result<()> {
        self.tracer.forget_connections()?;
        let first = Packet::random(&mut self.generator);
        let left = self.case(&first, tally)?.passed.filter(|passed| passed.opens_connection);
        match left.and_then(|left| first.answer(left.tuple, self.node.device_with(left.output?)?)) {
            Some(answer) => self.case(&answer, tally).map(drop),
            None => Ok(()),
        }
    }

    fn case(&mut self, packet: &Packet, tally: &mut Tally) -> Result<Trace> {
        let query = packet.query(&self.node.host);
        let replay = self.ruleset.replay(&query);
        // The kernel forwards no frame that was sent to many, and no rule has a part in that.
        let mut steps = replay.endings.iter().flat_map(|ending| &ending.steps);
        if packet.is_for_many() && steps.any(|step| matches!(step.action, Action::Dnat(_))) {
            return Ok(Trace::default());
        }
        let is_open =
            replay.certain().is_none() && replay.endings.iter().any(|ending| ending.result.discards());
        let before = (is_open && self.counted < COUNTED).then(|| self.reread()).transpose()?;
        self.counted += usize::from(before.is_some());

        self.node.send(packet)?;
        let trace = self.tracer.trace()?;
        let account = || {
            format!("{packet:?}\n\nThe kernel:\n{}\nReplay:\n{}", told_trace(&trace), told_replay(&replay))
        };
        compare(&replay, &trace).with_context(account)?;
        for (form, ruleset) in &self.forms {
            let other = ruleset.replay(&query);
            if form.may_give_up(&other) {
                continue;
            }
            compare(&form.as_the_kernels(other.clone()), &trace)
                .with_context(|| format!("{}\nFrom {form:?}:\n{}", account(), told_replay(&other)))?;
            let (asked, as_sure) = tally.forms.entry(*form).or_default();
            (*asked, *as_sure) = (*asked + 1, *as_sure + usize::from(other.result == replay.result));
        }
        if let Some(before) = before.filter(|_| trace.passed.is_none()) {
            tally.settled_by_counters +=
                usize::from(self.blames(&before, &query, &trace).with_context(account)?);
        }
        tally.cases += 1;
        tally.discarded += usize::from(trace.passed.is_none());
        tally.certain += usize::from(replay.certain().is_some());
        tally.same_steps += usize::from(has_same_steps(&replay, &trace));
        Ok(trace)
    }

    fn reread(&self) -> Result<Ruleset> {
        Ok(Ruleset::from_firewall(&dump(&self.node, &self.dumpers)?))
    }

    /// Whether the counters single a rule out. If they do it is the kernel's, and if not that one is a candidate.
    fn blames(&self, before: &Ruleset, query: &Query<'_>, trace: &Trace) -> Result<bool> {
        let blame = blame(Some(before), &self.reread()?, query, &ObservedDrop::default());
        ensure!(!blame.changed, "counters that moved were taken for a change of the rules");
        let mut named = blame.culprit.iter().map(|(ending, _)| ending).chain(&blame.candidates);
        ensure!(named.any(|ending| is_kernels(ending, trace)), "the wrong rule is blamed: {blame:?}");
        Ok(blame.culprit.is_some())
    }
}

/// Loads random rules, and gives the commands that dump them.
fn load(
    generator: &mut Generator,
    node: &TestNode,
    backends: &[Backend],
) -> Result<Vec<(DumpSource, String)>> {
    let feed =
        |program: &str, args: &[&str], input: String| node.netns.feed(program, args, &input).context(input);
    let mut dumpers = Vec::new();
    if backends != [Backend::Nftables] {
        feed("ipset", &["-exist", "restore"], iptables::ipsets(generator))?;
        dumpers.push((DumpSource::Ipset, generator.pick(&["ipset save", "ipset list"]).to_owned()));
    }
    for &backend in backends {
        let (mode, source) = match backend {
            Backend::IptablesLegacy => {
                ("legacy", generator.by_version(DumpSource::IptablesLegacy, DumpSource::Ip6tablesLegacy))
            }
            Backend::IptablesNft => {
                ("nft", generator.by_version(DumpSource::IptablesNft, DumpSource::Ip6tablesNft))
            }
            Backend::Nftables => {
                feed("nft", &["-f", "-"], nftables::rules(generator))?;
                dumpers.push((
                    DumpSource::Nftables,
                    format!("nft {}list ruleset", generator.pick(&["", "", "-a ", "-n "])),
                ));
                continue;
            }
        };
        let tool = format!("{}-{mode}", generator.by_version("iptables", "ip6tables"));
        feed(&format!("{tool}-restore"), &[], iptables::rules(generator))?;
        dumpers.push((source, format!("{tool}-save -c")));
    }
    Ok(dumpers)
}

fn dump(node: &TestNode, dumpers: &[(DumpSource, String)]) -> Result<Firewall> {
    let read = |(source, command): &(DumpSource, String)| {
        let printed = node.netns.run(command)?;
        let text: String =
            printed.split_inclusive("\n}\n").filter(|table| !table.contains(" witness {")).collect();
        Ok(Dump { source: *source, text: text.into() })
    };
    Ok(Firewall { dumps: dumpers.iter().map(read).collect::<Result<_>>()?, unread: Vec::new() })
}

/// What the kernel did must be one of replay's endings, and so the very one where replay is certain.
fn compare(replay: &Replay, trace: &Trace) -> Result<()> {
    // Five chains of one priority have too many orders to try, and replay says so.
    let is_orderless = |ending: &Ending| ending.reasons.iter().any(|why| why.starts_with("many chains"));
    if replay.endings.iter().any(is_orderless) {
        return Ok(());
    }
    if let Some(blind) = replay.endings.iter().find(|ending| ending.result == Decision::Unknown) {
        bail!("replay cannot follow these rules: {:?}", blind.reasons);
    }
    ensure!(replay.endings.iter().any(|ending| is_kernels(ending, trace)), "replay and the kernel disagree");
    Ok(())
}

fn is_kernels(ending: &Ending, trace: &Trace) -> bool {
    let rule = ending.rule.as_ref();
    let Some(passed) = trace.passed else {
        let rejects = rule.is_some_and(|rule| rule.text.to_lowercase().contains("reject"));
        let result = if rejects { Decision::Reject } else { Decision::Drop };
        return ending.result == result && rule.map(Hit::from).as_ref() == trace.hits.last();
    };
    let (ours, theirs) = (&ending.packet, passed.tuple);
    ending.result == Decision::Accept
        && rule.is_none_or(|rule| trace.hits.contains(&rule.into()))
        && ours.mark.is_none_or(|mark| mark == passed.mark)
        && (!ours.addresses_known || (ours.tuple.src, ours.tuple.dst) == (theirs.src, theirs.dst))
        && (!ours.ports_known || (ours.tuple.sport, ours.tuple.dport) == (theirs.sport, theirs.dport))
}

/// Whether replay lists just the rules that matched. It need not where a doubt, such as the order of two
/// chains, made no difference.
fn has_same_steps(replay: &Replay, trace: &Trace) -> bool {
    let rules =
        |hits: &mut dyn Iterator<Item = Hit>| hits.filter(|hit| hit.index.is_some()).collect::<BTreeSet<_>>();
    replay.certain().is_some_and(|ending| {
        rules(&mut ending.steps.iter().map(|step| Hit::from(&step.rule)))
            == rules(&mut trace.hits.iter().cloned())
    })
}

fn told_hit(Hit { backend, table, chain, index }: &Hit) -> String {
    format!("{backend} {table} {chain} {}", index.map_or("policy".into(), |index| index.to_string()))
}

fn told_trace(trace: &Trace) -> String {
    let hits: String = trace.hits.iter().map(|hit| format!("    {}\n", told_hit(hit))).collect();
    format!("{hits}  {:?}", trace.passed)
}

fn told_replay(replay: &Replay) -> String {
    let mut text = String::new();
    for Ending { result, steps, packet, reasons, .. } in &replay.endings {
        text.extend(
            steps.iter().map(|step| format!("    {}  {}\n", told_hit(&(&step.rule).into()), step.rule.text)),
        );
        text += &format!("  {result:?} {packet:?} {reasons:?}\n");
    }
    text
}
