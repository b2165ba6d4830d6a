//! A trace of a large cluster's node in each backend, with five different drops a second, and `report` on it.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use ipnet::IpNet;
use nix::sys::signal::Signal;
use podpath_lab::{Backend, Cluster, Lab, Pod, Proxy, Recording, Wiring};
use podpath_tests::load::{knock, paced};
use podpath_tests::pair::{list, plain};
use podpath_tests::usage::Usage;

use crate::big_rules::{BACKENDS, BigRules, SERVICE_PORT, address, service_address};
use crate::report::{run, timed};
use crate::table::{Sample, Table};

const RULES: u32 = 100_000;
const PODS: u32 = 250;
const ROUTES: u32 = 5000;
const CLOSED: [u16; 5] = [7001, 7002, 7003, 7004, 7005];
/// Each moves the counters of other rules. They are not traced.
const SERVICE_CALLS_A_SECOND: u32 = 50;
const NEW_SERVICE_EVERY: u32 = 20;
const REPORTED_SECONDS: u32 = 240;
const BUSY_COMMITS: Duration = Duration::from_millis(300);
const SELECTORS: [&str; 5] = ["--failures-only", "--to", "10.42.0.0/16", "-o", "json"];

/// The last has twice the rules.
const NODES: [(&str, Backend, u32); 4] = [
    ("iptables-legacy", Backend::Legacy, RULES),
    ("iptables-nft", Backend::Nft, RULES),
    ("nftables", Backend::Nftables, RULES),
    ("iptables-legacy with twice the rules", Backend::Legacy, 2 * RULES),
];

/// The traces end one at a time, because each then reads its rules.
static ENDING: Mutex<()> = Mutex::new(());

struct Traced {
    /// Each second's.
    resident: Vec<f64>,
    peak: f64,
    share_of_core: f64,
    bytes_a_minute: f64,
    /// How many drops had their own rule named while the trace ran, and how many there were.
    named: (usize, usize),
    /// The seconds from a signal to the exit.
    ending: f64,
    /// The recording as it was after [`REPORTED_SECONDS`].
    first_minutes: PathBuf,
}

/// The traces run side by side, because each is nearly idle.
pub fn measure(minutes: u32, keep: Option<&Path>, table: &mut Table) -> Result<()> {
    let labs = NODES.iter().map(|&(_, backend, _)| lab(backend)).collect::<Result<Vec<_>>>()?;
    let (mut nodes, mut recordings) = (Vec::new(), Vec::new());
    for (lab, &(name, backend, rules)) in labs.iter().zip(&NODES) {
        let rules = BigRules::load(lab.at("a")?, backend, rules, &CLOSED)?;
        if backend != Backend::Legacy {
            while_busy(name, lab, &rules, table)?;
        }
        nodes.push(rules);
    }
    for (lab, (name, ..)) in labs.iter().zip(NODES) {
        let (recording, ready) = start(lab)?;
        table.goal(
            &format!("Big node, {name}: start to ready"),
            format_args!("{ready:.2} s"),
            "under 1 s",
            ready < 1.0,
        );
        let began = Instant::now() - Duration::from_secs_f64(ready);
        recordings.push((recording, began));
        // Until it has read its rules.
        thread::sleep(Duration::from_secs(3));
    }
    let traced = thread::scope(|scope| {
        let each = labs.iter().zip(nodes).zip(recordings);
        let running: Vec<_> = each
            .map(|((lab, rules), (recording, began))| {
                scope.spawn(move || trace(lab, rules, recording, began, minutes * 60))
            })
            .collect();
        running.into_iter().map(|it| it.join().ok().context("a thread panicked")?).collect::<Result<Vec<_>>>()
    })?;
    for (traced, (name, _, rules)) in traced.iter().zip(NODES) {
        if let Some(folder) = keep {
            fs::create_dir_all(folder)?;
            fs::copy(&traced.first_minutes, folder.join(name.replace(' ', "-") + ".podpath"))?;
        }
        if rules == RULES {
            show(name, minutes, traced, table)?;
        }
    }
    let ratio = traced[3].peak / traced[0].peak;
    table.goal(
        "Twice the rules: peak memory",
        format_args!("{ratio:.2} times"),
        "at most twice",
        ratio <= 2.0,
    );
    Ok(())
}

fn pod(number: u32) -> String {
    format!("pod-{}", number % PODS)
}

fn lab(backend: Backend) -> Result<Lab> {
    let mut cluster = Cluster::new(Wiring::CALICO).node("a").node("b").pod(Pod::new("client", "b"));
    (cluster.backend, cluster.proxy) = (backend, Proxy::None);
    cluster.nodes[0].block.v4 = IpNet::new(Ipv4Addr::new(10, 42, 2, 0).into(), 23)?;
    let lab = Lab::up((0..PODS).fold(cluster, |cluster, number| cluster.pod(Pod::new(&pod(number), "a"))))?;
    let routes = (0..ROUTES).map(|number| {
        let block = address([10, 128, 0, 0], number * 64);
        format!("route add {block}/26 via {block} dev {} onlink\n", Wiring::CALICO.tunnel.v4)
    });
    lab.at("a")?.ip(&format!("route add blackhole {BACKENDS}\n{}", routes.collect::<String>()))?;
    Ok(lab)
}

/// With the seconds until it was ready.
fn start(lab: &Lab) -> Result<(Recording, f64)> {
    let began = Instant::now();
    let recording = lab.record(&plain().without_waiting_for_rules(), &["a"], &SELECTORS)?;
    Ok((recording, began.elapsed().as_secs_f64()))
}

/// To five ports, of other pods each second.
fn send_drops(lab: &Lab, second: u32) -> Result<()> {
    let to = (second * 5..).zip(CLOSED).map(|(number, port)| Ok((lab.ip(&pod(number))?, port)));
    let to = to.collect::<Result<Vec<_>>>()?;
    lab.at("client")?.enter(|| to.into_iter().try_for_each(|to| knock(0, to).map(drop)))
}

/// How many verdicts name the rule for their own port, and how many there are.
fn finish(recording: Recording) -> Result<(PathBuf, (usize, usize))> {
    let (mut files, runs) = recording.finish()?;
    let report = runs[0].json()?;
    let flows = list(&report["flows"]);
    let is_named = |flow: &&serde_json::Value| {
        flow["verdict"]["rule"]["text"]
            .as_str()
            .is_some_and(|rule| rule.contains(&format!("dport {}", flow["dport"])))
    };
    Ok((files.remove(0), (flows.iter().filter(is_named).count(), flows.len())))
}

fn while_busy(name: &str, lab: &Lab, rules: &BigRules<'_>, table: &mut Table) -> Result<()> {
    let is_done = AtomicBool::new(false);
    let (ready, (named, all)) = thread::scope(|scope| {
        let committer = scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                rules.touch()?;
                thread::sleep(BUSY_COMMITS);
            }
            anyhow::Ok(())
        });
        let traced = start(lab).and_then(|(recording, ready)| {
            paced(3, 1, |second| send_drops(lab, second))?;
            Ok((ready, finish(recording)?.1))
        });
        is_done.store(true, Ordering::Relaxed);
        committer.join().ok().context("a thread panicked")?.and(traced)
    })?;
    table.goal(
        &format!("Big node, {name}, a commit every 0.3 s: start to ready"),
        format_args!("{ready:.2} s; {named} of {all} drops have their rule named"),
        "under 1 s",
        ready < 1.0,
    );
    Ok(())
}

fn trace(
    lab: &Lab,
    mut rules: BigRules<'_>,
    mut recording: Recording,
    began: Instant,
    seconds: u32,
) -> Result<Traced> {
    let usage = Usage(recording.traces[0].id());
    let (mut resident, mut sizes) = (Vec::new(), Vec::new());
    let first_minutes = recording.files[0].with_extension("first.podpath");
    paced(seconds, 1, |second| {
        send_drops(lab, second)?;
        let calls = second * SERVICE_CALLS_A_SECOND..(second + 1) * SERVICE_CALLS_A_SECOND;
        let mut services = calls.map(|call| service_address(call * 37 % rules.services));
        lab.at("a")?.enter(|| services.try_for_each(|to| knock(0, (to, SERVICE_PORT)).map(drop)))?;
        if second % NEW_SERVICE_EVERY == NEW_SERVICE_EVERY - 1 {
            rules.add_services(1)?;
        }
        if second < REPORTED_SECONDS && [REPORTED_SECONDS, seconds].contains(&(second + 1)) {
            fs::copy(&recording.files[0], &first_minutes)?;
        }
        resident.push(usage.resident_mib()?);
        sizes.push(fs::metadata(&recording.files[0])?.len());
        Ok(())
    })?;
    let share_of_core = usage.time_with_children()?.as_secs_f64() / began.elapsed().as_secs_f64();
    let peak = usage.peak_mib()?;
    let _alone = ENDING.lock();
    let signalled = Instant::now();
    recording.traces[0].signal(Signal::SIGINT)?;
    let (file, named) = finish(recording)?;
    let ending = signalled.elapsed().as_secs_f64();
    // The first snapshot is the largest step.
    let first = sizes.iter().scan(0, |last, &size| Some(size - std::mem::replace(last, size))).max();
    let later = fs::metadata(&file)?.len() - first.unwrap_or(0);
    Ok(Traced {
        resident,
        peak,
        share_of_core,
        bytes_a_minute: later as f64 * 60.0 / f64::from(seconds),
        named,
        ending,
        first_minutes,
    })
}

fn show(name: &str, minutes: u32, traced: &Traced, table: &mut Table) -> Result<()> {
    let Traced { resident, peak, share_of_core, bytes_a_minute, named: (named, all), ending, first_minutes } =
        traced;
    let (quarters, is_flat) = Sample::quarters(resident, 0);
    table.goal(
        &format!("Big node, {name}: memory in each quarter of {minutes} min"),
        format_args!("{quarters} MiB; at most {peak:.0}"),
        "under 200 MiB, and flat after the first quarter",
        *peak < 200.0 && is_flat,
    );
    table.goal(
        "… drops whose rule it names",
        format_args!("{named} of {all}"),
        "all",
        named == all && *all > 0,
    );
    let megabytes = bytes_a_minute / 1e6;
    table.goal(
        "… the recording, after the first snapshot",
        format_args!("{megabytes:.2} MB a minute"),
        "under 1",
        megabytes < 1.0,
    );
    table.goal(
        "… CPU of podpath and its tools, with the start",
        format_args!("{:.1}% of a core", share_of_core * 100.0),
        "under 5%",
        *share_of_core < 0.05,
    );
    table.goal("… from a signal to its exit", format_args!("{ending:.1} s"), "under 5 s", *ending < 5.0);
    let (seconds, mib) = timed(3, || run("report", &[first_minutes]))?;
    table.goal(
        &format!("… `report` on {} min of that", minutes.min(REPORTED_SECONDS / 60)),
        format_args!("{}, {mib:.0} MiB", seconds.show(2, " s")),
        "under 3 s and 300 MiB",
        seconds.median() < 3.0 && mib < 300.0,
    );
    Ok(())
}
