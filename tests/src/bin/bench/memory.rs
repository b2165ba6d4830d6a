//! A long trace of all pod traffic on a full node, where connections fail and pods come and go.

use std::net::Ipv4Addr;

use anyhow::Result;
use ipnet::IpNet;
use podpath_lab::{Cluster, Lab, Pod, Wiring};
use podpath_tests::load::{ShortCalls, knock, paced};
use podpath_tests::pair::plain;
use podpath_tests::usage::Usage;

use crate::table::{Sample, Table};
use crate::tracers::{TRACED, UNRELATED};

const PODS: u32 = 250;
const RATE: u32 = 50;
const REFUSED_ONE_IN: u32 = 100;
/// After each period, the oldest pod makes way for a new one.
const PERIOD_SECONDS: u32 = 15;

pub fn measure(minutes: u32, table: &mut Table) -> Result<()> {
    let name = |number: u32| format!("pod-{number}");
    let mut cluster = Cluster::new(Wiring::CALICO).node("a").node("b").pod(Pod::new("web", "b"));
    cluster.nodes[0].block.v4 = IpNet::new(Ipv4Addr::new(10, 42, 2, 0).into(), 23)?;
    let mut lab =
        Lab::up((0..PODS).fold(cluster, |cluster, number| cluster.pod(Pod::new(&name(number), "a"))))?;
    let web = lab.ip("web")?;
    let calls = ShortCalls::new(lab.at("web")?, (web, TRACED).into())?;
    let recording = lab.record(&plain(), &["a"], &[""; 0])?;
    let usage = Usage(recording.traces[0].id());

    let mut resident = Vec::new();
    for period in 0..minutes * 60 / PERIOD_SECONDS {
        paced(RATE * PERIOD_SECONDS, RATE, |index| {
            lab.at(&name(period + index % PODS))?.enter(|| match (index + period) % REFUSED_ONE_IN {
                0 => knock(0, (web, UNRELATED)).map(drop),
                _ => calls.call(0),
            })
        })?;
        resident.push(usage.resident_mib()?);
        lab.remove_pod(&name(period))?;
        lab.add_pod(Pod::new(&name(period + PODS), "a"))?;
        lab.sync()?;
    }
    let (peak, maps) = (usage.peak_mib()?, usage.maps_mib()?);
    recording.stop()?;

    let (quarters, is_flat) = Sample::quarters(&resident, 1);
    table.goal(
        &format!("Memory with {PODS} pods, in each quarter of {minutes} min"),
        format_args!("{quarters} MiB; at most {peak:.1}"),
        "under 64 MiB, and flat after the first quarter",
        peak < 64.0 && is_flat,
    );
    table.note("… and for the probes' tables, in the kernel", format_args!("{maps:.1} MiB"));
    Ok(())
}
