//! Loads the BPF object and attaches as many of its probes as this kernel allows. All is held by descriptor,
//! so nothing outlives the process.

use anyhow::{Context, Result, anyhow};
use aya::programs::{BtfTracePoint, FEntry, FExit, KProbe, Program};
use aya::{Btf, Ebpf, EbpfLoader, VerifierLogLevel};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use podpath_common::{ABSENT, Access, Layout, Prefilter, Settings, Tables};

use super::btf::{DROP, HOOK_FUNCTION, KernelTypes, RECEIVE, SEND};
use super::filter::Compiled;
use super::links::Link;
use super::relocate::relocated;
use podpath_recording::{Features, NetnsId};

static OBJECT: &[u8] = aya::include_bytes_aligned!("probes.bpf.o");

/// About 35,000 events. It is mapped twice, so it counts double as resident memory.
const RING_BYTES: u32 = 8 << 20;
const HOOK_CALLS: u32 = 2048;
pub const DROP_PROGRAM: &str = "podpath_drop";
/// Where this variable is set, packets are read by helper calls on every kernel. It is for tests and the benchmark.
const FORCE_HELPER_READS: &str = "PODPATH_HELPER_READS";

pub struct LoadOptions<'a> {
    pub types: &'a KernelTypes,
    pub filter: &'a Compiled,
    pub netns: NetnsId,
    pub hooks: bool,
}

pub struct Loaded {
    pub ebpf: Ebpf,
    pub links: Vec<Link>,
    pub features: Features,
    /// What can't be seen, each as a sentence.
    pub limits: Vec<String>,
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Plain<T>(T);

// SAFETY: all are `repr(C)`, without padding, and only ever turned into bytes.
unsafe impl aya::Pod for Plain<Settings> {}
// SAFETY: as above.
unsafe impl aya::Pod for Plain<Tables> {}
// SAFETY: as above.
unsafe impl aya::Pod for Plain<Prefilter> {}

pub fn load(options: &LoadOptions<'_>) -> Result<Loaded> {
    // Before 5.11 maps count as locked memory. Where this fails, the load says whether it mattered.
    let _ = setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY);
    let (tables, sieve) = (Box::new(Plain(*options.filter.tables)), Box::new(Plain(*options.filter.sieve)));
    let settings =
        [Access::Packet, Access::Fields, Access::Helper].map(|access| Plain(settings(options, access)));
    let [packet, fields, helper] = &settings;
    let log_level = log::max_level() as u8;
    let hook_calls = if options.hooks { HOOK_CALLS } else { 1 };
    let mut loader = loader_without_btf()?;
    loader
        .verifier_log_level(if log::log_enabled!(log::Level::Debug) {
            VerifierLogLevel::default()
        } else {
            VerifierLogLevel::DISABLE
        })
        .override_global("FILTER", &*tables, true)
        .override_global("SIEVE", &*sieve, true)
        .override_global(aya_log::LEVEL, &log_level, true)
        .map_max_entries("EVENTS", RING_BYTES)
        .map_max_entries("HOOK_CALLS", hook_calls)
        .map_max_entries("HOOK_ARGUMENTS", hook_calls);
    let btf = options.types.for_aya()?;
    let object = relocated(OBJECT, &options.types.layout);
    let mut attempt = |settings| {
        let ebpf = loader.override_global("SETTINGS", settings, true).load(&object)?;
        let &Plain(Settings { access, .. }) = settings;
        anyhow::Ok(LoadAttempt { links: Vec::new(), ebpf, access, btf: &btf, types: options.types })
    };

    // Only the verifier knows which reads it allows. Use the cheapest kind that it accepts.
    let mut current = attempt(if std::env::var_os(FORCE_HELPER_READS).is_some() { fields } else { packet })?;
    let mut outcomes = current.load_tracepoints(false);
    for (slower, is_last) in [(fields, false), (helper, true)] {
        if outcomes.iter().any(|outcome| matches!(outcome, Err(Failure::Refused(_)))) {
            drop(current);
            current = attempt(slower)?;
            outcomes = current.load_tracepoints(is_last);
        }
    }
    let mut hooks = options.hooks.then(|| current.attach_fentry());
    if matches!(hooks, Some(Err(Failure::Refused(_)))) && has_kprobes() {
        let mut by_kprobes = attempt(helper)?;
        if by_kprobes.attach_kprobes().inspect_err(|error| log::debug!("{error:?}")).is_ok() {
            current = by_kprobes;
            outcomes = current.load_tracepoints(true);
            hooks = Some(Ok(()));
        }
    }
    let reads = if current.access == Access::Packet { "direct loads" } else { "helper calls" };
    log::info!("the probes read packets by {reads}");
    current.finish(outcomes, hooks)
}

/// aya's loader starts by parsing all of the kernel's BTF, for relocations that the probes don't have, and it has no
/// switch for that. So it is made on a thread whose own root has no `/sys`. Where that is denied, it is only slower.
fn loader_without_btf<'a>() -> Result<EbpfLoader<'a>> {
    let make = || {
        let _ = unshare(CloneFlags::CLONE_FS).and_then(|()| nix::unistd::chroot("/proc/self/fdinfo"));
        let mut loader = EbpfLoader::new();
        loader.btf(None);
        loader
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, make);
        let thread = thread.context("cannot start a thread; check `ulimit -u`")?;
        thread.join().map_err(|_| anyhow!("cannot prepare the loader of the probes"))
    })
}

fn settings(options: &LoadOptions<'_>, access: Access) -> Settings {
    Settings {
        layout: options.types.layout,
        access,
        netns: options.netns.0,
        ring_bytes: RING_BYTES,
        drop_reasons: (!options.types.drop_reasons.is_empty()).into(),
        names_sites: options.types.has_snprintf.into(),
    }
}

fn has_kprobes() -> bool {
    std::path::Path::new("/sys/bus/event_source/devices/kprobe").exists()
}

struct Tracepoint {
    program: &'static str,
    name: &'static str,
    /// What is lost without it.
    sees: &'static str,
}

const TRACEPOINTS: [Tracepoint; 3] = [
    Tracepoint { program: "podpath_receive", name: RECEIVE, sees: "Arriving packets" },
    Tracepoint { program: "podpath_send", name: SEND, sees: "Packets that are sent" },
    Tracepoint { program: DROP_PROGRAM, name: DROP, sees: "Drops" },
];

#[derive(Debug)]
enum Failure {
    /// The kernel lacks what the probe needs, whichever way it reads.
    Lacks(&'static str),
    Refused(anyhow::Error),
}

type LoadResult = Result<(), Failure>;

struct LoadAttempt<'a> {
    links: Vec<Link>,
    ebpf: Ebpf,
    access: Access,
    btf: &'a Btf,
    types: &'a KernelTypes,
}

/// Attaches a program and keeps its link. aya's kinds of program share no trait for that.
macro_rules! attach {
    ($attempt:ident, $kind:ty, $name:expr $(, $argument:expr)*) => {{
        let program = $attempt.program::<$kind>($name)?;
        let id = program.attach($($argument),*)?;
        let link = program.take_link(id)?;
        $attempt.links.push(Box::new(link));
    }};
}

impl LoadAttempt<'_> {
    fn program<'p, P>(&'p mut self, name: &str) -> Result<&'p mut P>
    where
        &'p mut P: TryFrom<&'p mut Program, Error = aya::programs::ProgramError>,
    {
        Ok(self.ebpf.program_mut(name).with_context(|| format!("the object has no {name}"))?.try_into()?)
    }

    /// Unless this is the last attempt, it ends at the first refusal.
    fn load_tracepoints(&mut self, is_last: bool) -> Vec<LoadResult> {
        let mut outcomes = Vec::new();
        for tracepoint in &TRACEPOINTS {
            let outcome = self.load_tracepoint(tracepoint);
            log::debug!("loading {}: {outcome:?}", tracepoint.program);
            let gives_up = !is_last && matches!(outcome, Err(Failure::Refused(_)));
            outcomes.push(outcome);
            if gives_up {
                break;
            }
        }
        outcomes
    }

    fn load_tracepoint(&mut self, tracepoint: &Tracepoint) -> LoadResult {
        let layout = &self.types.layout;
        if !finds_data(layout) || tracepoint.name != RECEIVE && !finds_network_header(layout) {
            return Err(Failure::Lacks("a field of sk_buff that leads to the headers"));
        }
        let btf = self.btf;
        let program: &mut BtfTracePoint = self.program(tracepoint.program).map_err(Failure::Refused)?;
        program.load(tracepoint.name, btf).map_err(|error| match error {
            aya::programs::ProgramError::Btf(_) => Failure::Lacks("the tracepoint"),
            error => Failure::Refused(error.into()),
        })
    }

    fn attach_fentry(&mut self) -> LoadResult {
        let layout = &self.types.layout;
        let state = [layout.hook_number, layout.hook_family, layout.hook_net];
        if !self.types.has_hook_function || state.contains(&ABSENT) || !finds_network_header(layout) {
            return Err(Failure::Lacks("nf_hook_slow with the expected arguments"));
        }
        let btf = self.btf;
        let mut attach = || {
            self.program::<FExit>("podpath_fexit")?.load(HOOK_FUNCTION, btf)?;
            self.program::<FEntry>("podpath_fentry")?.load(HOOK_FUNCTION, btf)?;
            attach!(self, FExit, "podpath_fexit");
            attach!(self, FEntry, "podpath_fentry");
            anyhow::Ok(())
        };
        attach().inspect_err(|error| log::debug!("{error:?}")).map_err(Failure::Refused)
    }

    fn attach_kprobes(&mut self) -> Result<()> {
        let layout = &self.types.layout;
        let registers = [layout.regs_first, layout.regs_second, layout.regs_result];
        anyhow::ensure!(!registers.contains(&ABSENT), "this architecture's registers are not known");
        for name in ["podpath_kret", "podpath_kprobe"] {
            self.program::<KProbe>(name)?.load()?;
            attach!(self, KProbe, name, HOOK_FUNCTION, 0);
        }
        Ok(())
    }

    fn finish(mut self, outcomes: Vec<LoadResult>, hooks: Option<LoadResult>) -> Result<Loaded> {
        let mut limits = Vec::new();
        let mut requirements = None;
        let mut live = [false; TRACEPOINTS.len()];
        for ((tracepoint, outcome), is_live) in TRACEPOINTS.iter().zip(outcomes).zip(&mut live) {
            let mut attach = || {
                attach!(self, BtfTracePoint, tracepoint.program);
                anyhow::Ok(())
            };
            let Tracepoint { name, sees, .. } = tracepoint;
            match outcome.and_then(|()| attach().map_err(Failure::Refused)) {
                Ok(()) => *is_live = true,
                Err(Failure::Lacks(what)) => {
                    limits.push(format!("{sees} are not seen: for {name}, this kernel lacks {what}."));
                    requirements = requirements.or(Some(anyhow!("it lacks {what}")));
                }
                Err(Failure::Refused(error)) => {
                    let cause = error.root_cause();
                    limits.push(format!("{sees} are not seen: the kernel refused to probe {name}: {cause}."));
                    requirements = Some(error);
                }
            }
        }
        if let Some(error) = requirements.filter(|_| !live.contains(&true)) {
            return Err(error);
        }
        match &hooks {
            Some(Err(Failure::Lacks(what))) => {
                limits.push(format!("--hooks has no effect: this kernel lacks {what}."));
            }
            Some(Err(Failure::Refused(_))) => limits.push(
                "--hooks has no effect: this kernel allows neither fexit nor kprobes on nf_hook_slow.".into(),
            ),
            _ => {}
        }
        limits.extend(missing_detail(&self.types.layout));
        let [receives, transmits, drops] = live;
        let features = Features {
            receives,
            transmits,
            drops,
            drop_reasons: drops && !self.types.drop_reasons.is_empty(),
            conntrack: self.types.layout.skb_nfct != ABSENT,
            hooks: matches!(hooks, Some(Ok(()))),
        };
        Ok(Loaded { ebpf: self.ebpf, links: self.links, features, limits })
    }
}

fn finds_data(layout: &Layout) -> bool {
    ![layout.skb_protocol, layout.skb_data, layout.skb_len, layout.skb_data_len].contains(&ABSENT)
}

fn finds_network_header(layout: &Layout) -> bool {
    finds_data(layout) && ![layout.skb_head, layout.skb_network_header].contains(&ABSENT)
}

fn missing_detail(layout: &Layout) -> impl Iterator<Item = String> {
    let details = [
        (layout.net_inum, "a packet's namespace, so every namespace on the machine counts as the node's own"),
        (layout.dev_ifindex.max(layout.skb_dev), "a packet's device"),
        (layout.skb_nfct, "a packet's conntrack entry, so flows are not followed through NAT"),
        (layout.skb_dst.max(layout.dst_dev), "a dropped packet's route"),
        (layout.skb_iif, "a packet's input device"),
        (layout.skb_mark, "a packet's mark"),
        (layout.shared_gso_size, "the size of offloaded segments"),
    ];
    let missing = details.into_iter().filter(|&(offset, _)| offset == ABSENT);
    missing.map(|(_, detail)| format!("This kernel's BTF does not describe {detail}."))
}
