//! Verdicts while the trace runs, and the exit code at its end.

use anyhow::Result;
use podpath_lab::Seen;
use podpath_tests::pair::{CLOSED, OPEN, Pair, list, plain, verdict};
use serde_json::Value;

use crate::*;

#[test]
fn a_verdict_is_printed_before_the_trace_ends() -> Result<()> {
    let pair = Pair::up()?;
    firewall(&pair, "-I")?;
    let trace = trace_b(&pair, &[])?;
    pair.call(OPEN, Seen::Answered)?;
    wait_for("a delivered flow", || Ok(trace.stdout()?.contains("delivered")))?;
    pair.call(BLOCKED, Seen::Timeout)?;
    wait_for("a dropped flow", || Ok(trace.stdout()?.contains("dropped on b")))?;
    let run = trace.stop()?;
    assert_exit(&run, 1);
    assert!(run.stdout.contains(RULE), "{}", run.stdout);
    Ok(())
}

#[test]
fn the_exit_code_is_0_for_delivered_flows_and_3_for_none() -> Result<()> {
    let pair = Pair::up()?;
    let (port, other) = (OPEN.to_string(), CLOSED.to_string());
    let traces =
        [trace_b(&pair, &["--port", &port])?, plain().trace(pair.lab.at("b")?, &["--port", &other])?];
    pair.call(OPEN, Seen::Answered)?;
    for (trace, code) in traces.into_iter().zip([0, 3]) {
        assert_exit(&trace.stop()?, code);
    }
    Ok(())
}

#[test]
fn a_trace_says_what_a_report_on_its_recording_says() -> Result<()> {
    let pair = Pair::up()?;
    firewall(&pair, "-I")?;
    let trace = trace_b(&pair, &["-o", "json"])?;
    let calls = [(OPEN, Seen::Answered), (CLOSED, Seen::Refused), (BLOCKED, Seen::Timeout)];
    let ports = calls.into_iter().map(|(port, seen)| pair.call(port, seen)).collect::<Result<Vec<_>>>()?;
    let (live, later) = (trace.stop()?.json()?, report(&[file(&pair)])?);
    assert_eq!(outcomes(&later), ["delivered", "refused", "dropped"]);
    assert_eq!(list(&live["flows"]).len(), 3);
    let gist = |verdict: &Value| ["outcome", "cause", "node", "summary"].map(|field| verdict[field].clone());
    for port in ports {
        assert_eq!(gist(verdict(&live, port)?), gist(verdict(&later, port)?));
    }
    Ok(())
}
