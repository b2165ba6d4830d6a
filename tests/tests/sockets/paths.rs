//! Loss and delay as podpath measures them, against what the wire counted and the sockets timed.
//!
//! With `PODPATH_SOCKETS_KEEP=FOLDER`, each run leaves its recordings there, with the counts in `wire.json`.

use std::io::Read;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use podpath_lab::wire::{Conditions, Counts};
use podpath_lab::{Lab, Wiring, in_parallel, patience};
use podpath_tests::pair::{Pair, list, plain};
use serde_json::{Value, json};
use socket2::SockRef;

use crate::files::{FileServer, ask, read};
use crate::{add_wire, has_wire, keep, outcome, report};

const DIRECTIONS: [(&str, &str); 2] = [("a", "b"), ("b", "a")];

/// Traffic from `client` on `a` to the file server on `b`, recorded on both nodes.
struct Run<T> {
    /// It holds the files.
    _lab: Lab,
    files: Vec<PathBuf>,
    /// For each of [`DIRECTIONS`].
    counts: Vec<Counts>,
    seen: T,
}

/// The wire's settings: the delay each way, and the loss in each of [`DIRECTIONS`].
#[derive(Clone, Copy, Debug)]
struct Setting {
    delay_ms: u64,
    loss: [f64; 2],
}

impl Setting {
    fn record<T: Send>(
        self,
        name: &str,
        traffic: impl FnOnce(&Lab, SocketAddr) -> Result<T> + Send,
    ) -> Result<Run<T>> {
        let lab = Lab::up(Pair::cluster(Wiring::CALICO))?;
        let (server, wire) = (FileServer::start(&lab)?, add_wire(&lab)?);
        let delayed = Conditions::default().delay(Duration::from_millis(self.delay_ms));
        wire.seed(1);
        for ((from, to), loss) in DIRECTIONS.into_iter().zip(self.loss) {
            wire.set_from_to(from, to, delayed.clone().loss(loss))?;
        }
        let recording = lab.record(&plain(), &["a", "b"], &[] as &[&str])?;
        wire.reset_counts();
        let seen = lab.at("client")?.enter(|| traffic(&lab, server.address))?;
        // The server goes on until it learns that the client has left.
        thread::sleep(Duration::from_millis(2 * self.delay_ms));
        // What is still being sent again gets through, so that the count of losses stands while the traces end.
        wire.set(delayed);
        thread::sleep(Duration::from_millis(500));
        wire.drain()?;
        let counts = DIRECTIONS.iter().map(|(from, to)| wire.counts(from, to)).collect::<Result<_>>()?;
        let run = Run { files: recording.stop()?, counts, seen, _lab: lab };
        if let Some(folder) = keep(name, &run.files)? {
            run.keep_counts(&folder, self)?;
        }
        Ok(run)
    }
}

fn ms(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// 1 ms or a tenth.
fn tolerance(ms: f64) -> f64 {
    (ms / 10.0).max(1.0)
}

#[track_caller]
fn ensure_between(what: &str, reported: &Value, least: f64, most: f64) -> Result<()> {
    let allowed = least - tolerance(least)..=most + tolerance(most);
    ensure!(
        reported.as_f64().is_some_and(|ms| allowed.contains(&ms)),
        "{what} is {reported}, not {allowed:.1?}"
    );
    Ok(())
}

impl<T> Run<T> {
    fn keep_counts(&self, folder: &Path, setting: Setting) -> Result<()> {
        let describe = |((from, to), counts): (&(&str, &str), &Counts)| {
            json!({"from": from, "to": to, "taken": counts.taken, "lost": counts.lost,
                   "set_delay_ms": setting.delay_ms, "mean_delay_ms": ms(counts.mean_delay())})
        };
        let counts: Value = DIRECTIONS.iter().zip(&self.counts).map(describe).collect();
        Ok(fs::write(folder.join("wire.json"), format!("{counts:#}\n"))?)
    }

    /// A busy machine holds packets longer than the wire was set to, and the budget records only some of them.
    /// So where the wire fell behind, the round trip may be up to the longest that it applied.
    fn check_paths(&self, setting: Setting) -> Result<()> {
        let report = report(&self.files)?;
        let set = setting.delay_ms as f64;
        let is_late = |counts: &Counts| ms(counts.mean_delay()) > set + tolerance(set) / 2.0;
        let held = |counts: &Counts| if is_late(counts) { counts.max_delay } else { counts.mean_delay() };
        let applied: f64 = self.counts.iter().map(|counts| ms(held(counts))).sum();
        for ((from, to), counts) in DIRECTIONS.into_iter().zip(&self.counts) {
            let path = list(&report["paths"]).iter().find(|path| path["from"] == from && path["to"] == to);
            let path = path.with_context(|| format!("there is no path from {from} to {to}"))?;
            let number = |field: &str| path[field].as_f64().with_context(|| format!("{path} has no {field}"));
            let loss = 1.0 - number("arrived")? / number("sent")?;
            ensure!(
                (loss - counts.loss()).abs() <= counts.loss() / 5.0,
                "{path} is a loss of {loss:.4}, but the wire lost {} of {}, or {:.4}",
                counts.lost,
                counts.taken,
                counts.loss()
            );
            let what = format!("the round trip from {from}");
            ensure_between(&what, &path["round_trip_ms"], 2.0 * set, applied)?;
        }
        Ok(())
    }

    fn exit_code(&self, args: &[&str]) -> Result<Option<i32>> {
        Ok(plain().report(&self.files, None, args)?.status.code())
    }

    /// Its verdict and timing.
    fn only_flow(&self) -> Result<Value> {
        let report = report(&self.files)?;
        let [flow] = list(&report["flows"]) else { anyhow::bail!("there is not one flow in {report:#}") };
        Ok(json!({"verdict": flow["verdict"], "timing": flow["timing"]}))
    }
}

/// Runs the traffic at 1, 5 and 25% loss and at 2 and 50 ms.
fn at_each_setting(name: &str, lossy: [bool; 2], traffic: fn(&Lab, SocketAddr) -> Result<()>) -> Result<()> {
    let mut wrong = Vec::new();
    for delay_ms in [2, 50] {
        let checked: Vec<_> = in_parallel([1, 5, 25], |percent| {
            let loss = lossy.map(|lossy| if lossy { f64::from(percent) / 100.0 } else { 0.0 });
            let (setting, name) =
                (Setting { delay_ms, loss }, format!("{name}-{percent}-percent-{delay_ms}-ms"));
            let run = setting.record(&name, traffic)?;
            ensure!(run.counts[1].lost > 0, "{name}: the wire lost nothing");
            Ok(run.check_paths(setting).err().map(|error| format!("{name}: {error}")))
        })?;
        wrong.extend(checked.into_iter().flatten());
    }
    ensure!(wrong.is_empty(), "{}", wrong.join("\n"));
    Ok(())
}

#[test]
fn many_short_flows_show_the_loss_and_the_round_trip() -> Result<()> {
    if !has_wire() {
        return Ok(());
    }
    at_each_setting("short", [true, true], |_, server| {
        in_parallel(0..300, |number| {
            thread::sleep(Duration::from_millis(7) * number);
            // Some fail at this loss, and their packets count like any others.
            ask(server, 600, 0, Duration::from_millis(1500)).and_then(|stream| read(&stream, 600)).ok();
            Ok(())
        })
    })
}

#[test]
fn one_bulk_flow_shows_the_loss_and_the_round_trip() -> Result<()> {
    if !has_wire() {
        return Ok(());
    }
    at_each_setting("bulk", [false, true], |lab, server| {
        let mut stream = ask(server, u64::MAX, 0, patience())?;
        stream.set_read_timeout(Some(Duration::from_millis(100)))?;
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        let (began, mut buffer) = (Instant::now(), vec![0; 65_536]);
        loop {
            let lost = lab.wire()?.counts("b", "a")?.lost;
            if lost >= 150 || (lost >= 5 && began.elapsed().as_secs() >= 6) || began.elapsed() > patience() {
                return Ok(());
            }
            // A timeout only means that TCP is waiting to send again.
            stream.read_exact(&mut buffer).ok();
        }
    })
}

#[test]
fn a_slow_server_is_timed_and_the_network_is_not_blamed() -> Result<()> {
    const WAIT_MS: u64 = 400;
    if !has_wire() {
        return Ok(());
    }
    let run = Setting { delay_ms: 20, loss: [0.0; 2] }.record("slow-server", |_, server| {
        let began = Instant::now();
        read(&ask(server, 600, WAIT_MS, patience())?, 600)?;
        Ok(ms(began.elapsed()))
    })?;
    let flow = run.only_flow()?;
    assert_eq!(outcome(&flow), "delivered");
    // The client waited for the server and for two round trips.
    ensure_between("the server's time", &flow["timing"]["server_ms"], WAIT_MS as f64, run.seen - 80.0)?;
    ensure_between(
        "the round trip",
        &flow["timing"]["round_trip_ms"],
        40.0,
        run.seen - WAIT_MS as f64 - 40.0,
    )?;
    assert_ne!(flow["verdict"]["degraded"]["cause"], "packet_loss", "{flow:#}");

    assert_eq!(run.exit_code(&[])?, Some(0));
    assert_eq!(run.exit_code(&["--max-loss", "1%", "--max-latency", "60s"])?, Some(0));
    assert_eq!(run.exit_code(&["--max-latency", "20ms"])?, Some(1));
    Ok(())
}

#[test]
fn a_download_through_loss_is_degraded_and_fails_only_past_the_limit() -> Result<()> {
    const SIZE: u64 = 600_000;
    if !has_wire() {
        return Ok(());
    }
    let setting = Setting { delay_ms: 2, loss: [0.0, 0.1] };
    let run = setting.record("degraded", |_, server| Ok(read(&ask(server, SIZE, 0, patience())?, SIZE)?))?;
    ensure!(run.counts[1].loss() > 0.04, "the wire lost only {}", run.counts[1].loss());
    let flow = run.only_flow()?;
    assert_eq!(outcome(&flow), "delivered");
    let degraded = &flow["verdict"]["degraded"];
    assert!(degraded["cause"] == "packet_loss" && degraded["direction"] == "reply", "{flow:#}");
    assert!(flow["timing"]["retransmissions"].as_u64() > Some(0), "{flow:#}");

    let text = plain().report(&run.files, None, &[])?;
    assert!(
        text.stdout.lines().any(|line| line.starts_with('!')) && !text.stdout.contains('✓'),
        "{}",
        text.stdout
    );
    assert_eq!(text.status.code(), Some(0));
    assert_eq!(run.exit_code(&["--max-loss", "50%"])?, Some(0));
    assert_eq!(run.exit_code(&["--max-loss", "1%"])?, Some(1));
    Ok(())
}
