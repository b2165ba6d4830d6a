//! The candidates, and how they take turns.
//!
//! The lab's nodes share a kernel, so one set of probes is run for every hop of both nodes and of the network
//! between them. For unrelated traffic, one podpath thus costs a little more than one on each real node would.

use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, HashMap, Map, MapData, MapInfo};
use aya::programs::tp_btf::BtfTracePointLink;
use aya::programs::{BtfTracePoint, ProgramInfo, loaded_programs};
use aya::{Btf, Ebpf, EbpfLoader};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use podpath_common::NetnsBit;
use podpath_lab::{Lab, Netns, Podpath, Trace, patience};
use podpath_tests::pair::plain;
use podpath_tests::usage::Usage;
use rand::seq::SliceRandom;

use crate::table::Sample;

pub const NODES: [&str; 2] = ["a", "b"];
/// What the tracers are told to watch, at `web`'s address.
pub const TRACED: u16 = 5201;
/// Traffic to the same pod, so that no filter can rule it out by its address alone.
pub const UNRELATED: u16 = 5202;
const TRACEPOINTS: [&str; 3] = ["netif_receive_skb", "net_dev_queue", "kfree_skb"];

/// Measures each candidate once a round, in a new order each time.
pub fn take_turns<C: Copy, const N: usize>(
    rounds: u32,
    candidates: [C; N],
    mut measure: impl FnMut(C) -> Result<f64>,
) -> Result<[Sample; N]> {
    let mut samples: [Sample; N] = std::array::from_fn(|_| Sample::default());
    let mut order: [usize; N] = std::array::from_fn(|index| index);
    for _ in 0..rounds {
        order.shuffle(&mut rand::rng());
        for index in order {
            samples[index].0.push(measure(candidates[index])?);
        }
    }
    Ok(samples)
}

pub fn last_core() -> Result<usize> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count()).rfind(|&core| allowed.is_set(core) == Ok(true)).unwrap_or(0))
}

/// Runs the work, and the programs that it starts, on the last core.
pub fn on_one_core<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let pinned = || {
        let mut one = CpuSet::new();
        one.set(last_core()?)?;
        sched_setaffinity(Pid::from_raw(0), &one)?;
        work()
    };
    std::thread::scope(|scope| scope.spawn(pinned).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Traces the watched port on one node, into `NODE.podpath` in the lab's folder.
pub fn podpath(lab: &Lab, node: &str) -> Result<Trace> {
    trace(&plain(), lab, node)
}

fn trace(podpath: &Podpath, lab: &Lab, node: &str) -> Result<Trace> {
    let target = SocketAddr::new(lab.ip("web")?, TRACED).to_string();
    let file = lab.scratch().path().join(format!("{node}.podpath"));
    podpath.trace(lab.at(node)?, &["--to", &target, "--force", "-w", &file.to_string_lossy()])
}

/// The same in the language of tcpdump and pwru.
pub fn pcap_filter(lab: &Lab) -> Result<String> {
    Ok(format!("host {} and port {TRACED}", lab.ip("web")?))
}

pub fn tcpdump(lab: &Lab, node: &str) -> Result<Peer> {
    let mut command = lab.at(node)?.command("tcpdump");
    command.args(["-n", "-i", "any", "-w", "-", &pcap_filter(lab)?]);
    Peer::start(command, "listening on", &lab.scratch().path().join("tcpdump.log"))
}

/// Another tracer. It is interrupted, and waited for, when this is dropped.
pub struct Peer(Child);

impl Peer {
    /// Returns once it has written `ready` to its standard error, which goes to `log`.
    pub fn start(mut command: Command, ready: &str, log: &Path) -> Result<Self> {
        let name = command.get_program().display().to_string();
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(log)?);
        let mut peer = Self(command.spawn().with_context(|| format!("cannot start {name}"))?);
        let began = Instant::now();
        loop {
            let said = String::from_utf8_lossy(&std::fs::read(log)?).into_owned();
            if said.contains(ready) {
                return Ok(peer);
            }
            let is_alive = peer.0.try_wait()?.is_none();
            ensure!(is_alive && began.elapsed() < patience() * 3, "{name} did not get ready: {said}");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        if let (Ok(None), Ok(id)) = (self.0.try_wait(), self.0.id().try_into()) {
            let _ = kill(Pid::from_raw(id), Signal::SIGINT);
            let _ = self.0.wait();
        }
    }
}

/// The probes of a podpath that has ended, with their maps as it left them. A trace takes too long to start for
/// turns of milliseconds, so the benchmark attaches these itself. Nothing reads their ring.
pub struct Probes {
    programs: Vec<BtfTracePoint>,
    pub has_direct_loads: bool,
}

impl Probes {
    pub fn of(podpath: Podpath, lab: &Lab, node: &str) -> Result<Self> {
        let trace = trace(&podpath.env("PODPATH_LOG", "info"), lab, node)?;
        let ids = Usage(trace.id()).program_ids()?;
        let own = loaded_programs().flatten().filter(|program| ids.contains(&program.id().into()));
        // SAFETY: without `--hooks`, podpath loads no other kind of tracing program.
        let open =
            |program: ProgramInfo| unsafe { BtfTracePoint::from_program_info(program, "podpath".into()) };
        let programs = own.map(open).collect::<Result<Vec<_>, _>>()?;
        let said = trace.stop()?.with_verdicts()?.stderr;
        ensure!(programs.len() == TRACEPOINTS.len(), "podpath has {} probes: {said}", programs.len());
        Ok(Self { programs, has_direct_loads: said.contains("by direct loads") })
    }

    /// Adds a namespace to those that they record.
    pub fn record_too(&self, place: &Netns) -> Result<()> {
        let netns =
            place.enter(|| Ok(u32::try_from(std::fs::metadata("/proc/thread-self/ns/net")?.ino())?))?;
        HashMap::<_, u32, u8>::try_from(Map::HashMap(self.map("PODS")?))?.insert(netns, 1, 0)?;
        let mut bitmap = Array::<_, u64>::try_from(Map::Array(self.map("POD_BITS")?))?;
        let NetnsBit { word, mask } = NetnsBit::of(netns);
        Ok(bitmap.set(word, bitmap.get(&word, 0)? | mask, 0)?)
    }

    fn map(&self, name: &str) -> Result<MapData> {
        let mut ids =
            self.programs.iter().filter_map(|program| program.info().ok()?.map_ids().ok()?).flatten();
        let id = ids.find(|&id| MapInfo::from_id(id).is_ok_and(|map| map.name_as_str() == Some(name)));
        Ok(MapData::from_id(id.with_context(|| format!("the probes have no map {name}"))?)?)
    }

    pub fn attach(&mut self) -> Result<Vec<BtfTracePointLink>> {
        self.programs.iter_mut().map(attach).collect()
    }
}

/// An empty program for each of podpath's tracepoints: the least that any tracer can cost.
pub struct Floor(Vec<Ebpf>);

impl Floor {
    pub fn load() -> Result<Self> {
        let object = aya::include_bytes_aligned!("../../../../tracer/capture/src/probes/probes.bpf.o");
        let btf = Btf::from_sys_fs()?;
        let load = |tracepoint| {
            let mut loader = EbpfLoader::new();
            // The maps whose size podpath sets. A ring's must be a multiple of any page size.
            loader.btf(None).map_max_entries("EVENTS", 1 << 16);
            loader.map_max_entries("HOOK_CALLS", 1).map_max_entries("HOOK_ARGUMENTS", 1);
            let mut ebpf = loader.load(object)?;
            empty_program(&mut ebpf)?.load(tracepoint, &btf)?;
            Ok(ebpf)
        };
        TRACEPOINTS.map(load).into_iter().collect::<Result<_>>().map(Self)
    }

    pub fn attach(&mut self) -> Result<Vec<BtfTracePointLink>> {
        self.0.iter_mut().map(|ebpf| attach(empty_program(ebpf)?)).collect()
    }
}

fn attach(program: &mut BtfTracePoint) -> Result<BtfTracePointLink> {
    let link = program.attach()?;
    Ok(program.take_link(link)?)
}

fn empty_program(ebpf: &mut Ebpf) -> Result<&mut BtfTracePoint> {
    Ok(ebpf.program_mut("podpath_floor").context("the probes have no empty program")?.try_into()?)
}
