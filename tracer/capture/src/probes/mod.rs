//! The running probes: their ring, their count of lost events, and the namespaces that they record.

mod btf;
mod decode;
mod filter;
mod links;
mod load;
mod relocate;
mod requirements;
mod scope;
mod sites;

use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{Map, MapData, MapError, PerCpuArray, RingBuf};
use aya::programs::Program;
use aya_log::EbpfLogger;
use podpath_common::Lost;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use self::btf::KernelTypes;
pub use self::links::Links;
pub use self::requirements::kernel_release;
pub use self::scope::Scope;
use self::sites::Sites;
use super::{Clock, heap};
use podpath_recording::{Features, Filter, Loss, LossKind, NetnsId, Record, Time};

/// A kernel that looks able to run the probes.
pub struct Kernel(KernelTypes);

impl Kernel {
    /// The error says why this process can't trace, and what to do.
    pub fn check_privileges() -> Result<()> {
        requirements::check_privileges()
    }

    pub fn examine() -> Result<Self> {
        let vmlinux = requirements::read_btf("vmlinux").map_err(|error| requirements::no_btf(&error))?;
        let types = KernelTypes::read(&vmlinux, |module| requirements::read_btf(module).ok());
        let types = types.map_err(|error| requirements::no_btf(&error))?;
        if types.has_ring_buffer { Ok(Self(types)) } else { Err(requirements::too_old()) }
    }
}

/// What a trace would see here, and what it would not. The probes are attached for a moment to find out.
pub fn what_is_visible() -> Result<(Features, Vec<String>)> {
    Kernel::check_privileges()?;
    // No namespace has this number, so nothing is recorded.
    let (probes, _) =
        Probes::attach(Kernel::examine()?, &Filter::default(), NetnsId(u32::MAX), true, &Links::default())?;
    Ok((probes.features, probes.limits))
}

pub struct Probes {
    ebpf: Ebpf,
    ring: RingBuf<MapData>,
    lost: PerCpuArray<MapData, u64>,
    sites: Sites,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
    /// How many losses of each kind have been reported, and up to when.
    reported: [u64; Lost::ALL.len()],
    reported_until: Time,
    reported_drop_misses: u64,
    /// The kernel's counts of times that it skipped a probe.
    misses: u64,
    /// The drop probe's are kept apart. Any process may free a packet and be interrupted by another that is freed, so
    /// a busy node has some, and they hide no packet's way.
    drop_misses: u64,
    pub features: Features,
    /// What can't be seen, each as a sentence.
    pub limits: Vec<String>,
}

impl Probes {
    /// Until the scope is set, only `netns` is recorded. The probes stay attached as long as `links` holds them.
    pub fn attach(
        kernel: Kernel,
        filter: &Filter,
        netns: NetnsId,
        hooks: bool,
        links: &Links,
    ) -> Result<(Self, Scope)> {
        let Kernel(types) = kernel;
        let compiled = filter::compile(filter);
        let options = load::LoadOptions { types: &types, filter: &compiled, netns, hooks };
        let load::Loaded { mut ebpf, links: attached, features, mut limits } =
            load::load(&options).map_err(|error| requirements::not_loaded(&error))?;
        links.hold(attached);
        if compiled.is_widened {
            limits.push(
                "There are too many selectors to match exactly, so some other flows may be recorded too."
                    .into(),
            );
        }
        // Before the ring is mapped, so that the two are never resident together.
        heap::release_free_pages();
        let scope = Scope::new(take(&mut ebpf, "PODS")?, take(&mut ebpf, "POD_BITS")?);
        let probes = Self {
            ring: take(&mut ebpf, "EVENTS")?,
            lost: take(&mut ebpf, "LOST")?,
            sites: Sites::new(types.drop_reasons, take(&mut ebpf, "SITE_NAMES")?),
            logger: log::log_enabled!(log::Level::Debug).then(|| EbpfLogger::init(&mut ebpf).ok()).flatten(),
            ebpf,
            reported: [0; Lost::ALL.len()],
            reported_until: Time(0),
            reported_drop_misses: 0,
            misses: 0,
            drop_misses: 0,
            features,
            limits,
        };
        Ok((probes, scope))
    }

    /// Signals when much is waiting in the ring. The probes wake nobody for a few events.
    pub fn wakeup(&self) -> std::io::Result<AsyncFd<OwnedFd>> {
        let ring = self.ring.as_fd().try_clone_to_owned()?;
        // SAFETY: the descriptor is owned, so it stays open and the same for as long as it is registered.
        Ok(unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) }?)
    }

    /// Takes the events up to `until` out of the ring. Losses come first, so that no flow is judged without them.
    pub fn drain(&mut self, clock: Clock, until: Time, mut sink: impl FnMut(Record)) {
        self.report_losses(clock, &mut sink);
        while let Some(record) = self.ring.next() {
            let Some((raw, headers)) = decode::split(&record) else { continue };
            let time = clock.at(raw.time);
            let site = || {
                let (id, new) = self.sites.find(raw.location, raw.reason);
                new.map(Record::DropSite).map(&mut sink);
                id
            };
            decode::event(&raw, headers, time, site).map(Record::Event).map(&mut sink);
            if time > until {
                break;
            }
        }
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
    }

    fn report_losses(&mut self, clock: Clock, mut sink: impl FnMut(Record)) {
        let from = std::mem::replace(&mut self.reported_until, clock.now());
        self.count_misses();
        let mut report = |total: u64, reported: &mut u64, why, only_drops| {
            let events = total.saturating_sub(std::mem::replace(reported, total));
            if events != 0 {
                sink(Record::Loss(Loss { from, to: clock.now(), events, why, only_drops }));
            }
        };
        report(self.drop_misses, &mut self.reported_drop_misses, LossKind::Recursion, true);
        for (lost, reported) in Lost::ALL.into_iter().zip(&mut self.reported) {
            let Ok(counts) = self.lost.get(&(lost as u32), 0) else { continue };
            let (why, more) = match lost {
                Lost::RingFull => (LossKind::RingFull, 0),
                Lost::Recursion => (LossKind::Recursion, self.misses),
                Lost::Unreadable => (LossKind::Unreadable, 0),
                Lost::Flood => (LossKind::Flood, 0),
            };
            report(counts.iter().sum::<u64>() + more, reported, why, false);
        }
    }

    fn count_misses(&mut self) {
        let misses = |program: &Program| {
            let info = format!("/proc/self/fdinfo/{}", program.fd().ok()?.as_fd().as_raw_fd());
            let info = std::fs::read_to_string(info).ok()?;
            info.lines().find_map(|line| line.strip_prefix("recursion_misses:")?.trim().parse::<u64>().ok())
        };
        let others = self.ebpf.programs().filter(|&(name, _)| name != load::DROP_PROGRAM);
        self.misses = self.misses.max(others.filter_map(|(_, program)| misses(program)).sum());
        self.drop_misses =
            self.drop_misses.max(self.ebpf.program(load::DROP_PROGRAM).and_then(misses).unwrap_or(0));
    }
}

fn take<M: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<M> {
    let map = ebpf.take_map(name).with_context(|| format!("the probes have no map {name}"))?;
    M::try_from(map).with_context(|| format!("cannot open the probes' map {name}"))
}
