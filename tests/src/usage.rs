//! What a running process uses, as `/proc` tells it.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result};

pub const MIB: f64 = 1024.0 * 1024.0;

#[derive(Clone, Copy)]
pub struct Usage(pub u32);

impl Usage {
    pub fn resident_mib(self) -> Result<f64> {
        self.status_mib("VmRSS")
    }

    pub fn peak_mib(self) -> Result<f64> {
        self.status_mib("VmHWM")
    }

    /// What its BPF maps take in the kernel, but for the ring, which is resident memory too.
    pub fn maps_mib(self) -> Result<f64> {
        const RING: u64 = 27;
        let maps = self.objects("map_id")?;
        let others = maps.iter().filter(|info| number(info, "map_type") != Some(RING));
        Ok(others.filter_map(|info| number(info, "memlock")).sum::<u64>() as f64 / MIB)
    }

    /// How long its BPF programs have run, and how often, while the kernel kept statistics.
    pub fn probe_time(self) -> Result<(Duration, u64)> {
        let programs = self.objects("prog_id")?;
        let total = |name| programs.iter().filter_map(|info| number(info, name)).sum();
        Ok((Duration::from_nanos(total("run_time_ns")), total("run_cnt")))
    }

    /// The kernel's ids of its BPF programs.
    pub fn program_ids(self) -> Result<Vec<u64>> {
        Ok(self.objects("prog_id")?.iter().filter_map(|info| number(info, "prog_id")).collect())
    }

    /// The time that its living threads have spent on a processor.
    pub fn processor_time(self) -> Result<Duration> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0))?.flatten();
        let lines = threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
        Ok(Duration::from_nanos(lines.filter_map(|line| line.split(' ').next()?.parse::<u64>().ok()).sum()))
    }

    /// The time that it, and the children that it has waited for, have spent on a processor.
    pub fn time_with_children(self) -> Result<Duration> {
        const TICK: Duration = Duration::from_millis(10);
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.0))?;
        let fields = stat.rsplit(") ").next().unwrap_or_default().split(' ');
        Ok(TICK * fields.skip(11).take(4).map(str::parse::<u32>).sum::<Result<u32, _>>()?)
    }

    fn status_mib(self, name: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0))?;
        Ok(number(&status, name).with_context(|| format!("process {} has ended", self.0))? as f64 / 1024.0)
    }

    /// The `fdinfo` of each BPF object with this kind of id, once however many descriptors it has.
    fn objects(self, id: &str) -> Result<Vec<String>> {
        let files = fs::read_dir(format!("/proc/{}/fdinfo", self.0))?.flatten();
        let infos = files.filter_map(|file| fs::read_to_string(file.path()).ok());
        let objects = infos.filter(|info| number(info, "link_id").is_none());
        let by_id: BTreeMap<_, _> = objects.filter_map(|info| Some((number(&info, id)?, info))).collect();
        Ok(by_id.into_values().collect())
    }
}

fn number(text: &str, name: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}
