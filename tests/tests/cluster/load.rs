//! A busy machine delays packets, and that is no fault of the network.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, hint, thread};

use crate::shell::{leftovers, sh};

const RUNS_VARIABLE: &str = "PODPATH_LOAD_RUNS";
const DEFAULT_RUNS: u32 = 3;
const RUN_TIMEOUT: Duration = Duration::from_secs(120);

/// Keeps every core busy until `work` returns, or for `RUN_TIMEOUT` if it panics or hangs.
fn with_busy_cores<T>(work: impl FnOnce() -> T) -> T {
    let (done, deadline) = (AtomicBool::new(false), Instant::now() + RUN_TIMEOUT);
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) && Instant::now() < deadline {
                    hint::spin_loop();
                }
            });
        }
        let result = work();
        done.store(true, Ordering::Relaxed);
        result
    })
}

#[test]
fn a_healthy_service_passes_every_time_while_all_cores_are_busy() {
    let runs = env::var(RUNS_VARIABLE).map_or(DEFAULT_RUNS, |runs| runs.parse().expect(RUNS_VARIABLE));
    assert!(runs > 0, "{RUNS_VARIABLE} must be at least 1");
    let line = format!("timeout --kill-after=10 {} podpath check svc/shop/web", RUN_TIMEOUT.as_secs());
    for run in 1..=runs {
        let ran = with_busy_cores(|| sh(&line));
        assert_eq!(ran.code, Some(0), "run {run} of {runs}:\n{}{}", ran.err, ran.out);
        ran.says(&["all 9 connections worked"]);
        assert_eq!(leftovers(), "");
    }
}
