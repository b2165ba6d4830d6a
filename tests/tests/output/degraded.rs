//! Loss and delay in each format, and the limits on them. The lab's wire makes both.

use std::collections::BTreeSet;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use anyhow::Result;
use podpath_lab::Seen;
use podpath_lab::wire::Conditions;
use podpath_tests::hold_to_schema;
use podpath_tests::pair::{OPEN, Pair, assert_refused, list, plain};
use serde_json::{Value, json};

use crate::check::as_check;
use crate::incident::Incident;
use crate::{golden, has, html};

/// One way.
const DELAY: Duration = Duration::from_millis(15);

struct Incidents {
    /// Three connections, with the wire's delay.
    distant: Incident,
    /// One connection, and then two that each lose their first SYN.
    lossy: Incident,
    /// Eight connections work, six fail, and eight work.
    outage: Incident,
}

static INCIDENTS: LazyLock<Incidents> = LazyLock::new(|| record().unwrap());

fn delayed() -> Conditions {
    Conditions::default().delay(DELAY)
}

fn record() -> Result<Incidents> {
    let pair = Pair::up()?;
    let wire = pair.lab.wire()?;
    wire.set(delayed());
    pair.call(OPEN, Seen::Answered)?;
    let calls = |count, seen| {
        (0..count).try_for_each(|_| pair.call(OPEN, seen).map(drop))?;
        wire.drain()
    };
    let record = |name, act: &dyn Fn() -> Result<()>| {
        wire.set(delayed());
        Incident::of(name, &pair.lab, &["a", "b"], &["--port", &OPEN.to_string()], act)
    };
    let distant = record("distant", &|| calls(3, Seen::Answered))?;
    let lossy = record("lossy", &|| {
        calls(1, Seen::Answered)?;
        let ports = Mutex::new(BTreeSet::new());
        wire.set(delayed().drop_if(move |packet| {
            let is_request = packet.inner.is_syn() && packet.inner.destination_port == OPEN;
            is_request && ports.lock().unwrap().insert(packet.inner.source_port)
        }));
        calls(2, Seen::Answered)
    })?;
    let outage = record("outage", &|| {
        calls(8, Seen::Answered)?;
        pair.lab
            .at("b")?
            .run(&format!("iptables-nft -t raw -I PREROUTING -p tcp --dport {OPEN} --syn -j DROP"))?;
        calls(6, Seen::Timeout)?;
        pair.lab.at("b")?.run("iptables-nft -t raw -D PREROUTING 1")?;
        calls(8, Seen::Answered)
    })?;
    Ok(Incidents { distant, lossy, outage })
}

/// The exit code, and the output on one line.
fn run(incident: &Incident, args: &[&str]) -> Result<(i32, String)> {
    let run = incident.report(args)?;
    Ok((run.status.code().unwrap(), run.stdout.split_whitespace().collect::<Vec<_>>().join(" ")))
}

fn json_of(incident: &Incident, args: &[&str]) -> Result<Value> {
    incident.report(&[args, &["-o", "json"]].concat())?.json()
}

#[test]
fn a_degraded_flow_is_marked_and_comes_before_the_healthy_ones() -> Result<()> {
    let run = INCIDENTS.lossy.report(&[])?;
    let text = &run.stdout;
    assert_eq!(run.status.code(), Some(0), "{text}");
    let symbols: String =
        text.lines().filter_map(|line| line.chars().next()).filter(|c| "!✓✗?".contains(*c)).collect();
    assert_eq!(symbols, "!!✓", "the heading, the degraded flows and the healthy one:\n{text}");
    assert!(text.lines().next().unwrap().contains("packet loss"), "{text}");
    for words in ["  Fix ", "round trip", "2 retransmissions", "a → b", "3 delivered (2 degraded)"] {
        assert!(text.contains(words), "{words} in\n{text}");
    }
    assert!(text.lines().all(|line| line.chars().count() <= 80), "{text}");
    Ok(())
}

#[test]
fn json_has_the_times_the_paths_and_the_limits() -> Result<()> {
    let report = json_of(&INCIDENTS.lossy, &["--max-loss", "1%", "--max-latency", "10s"])?;
    let causes: Vec<_> =
        list(&report["flows"]).iter().map(|flow| &flow["verdict"]["degraded"]["cause"]).collect();
    assert_eq!(json!(causes), json!([null, "packet_loss", "packet_loss"]));
    let there = list(&report["paths"]).iter().find(|path| path["from"] == "a").unwrap();
    let [sent, arrived] = ["sent", "arrived"].map(|field| there[field].as_f64().unwrap());
    assert_eq!(sent - arrived, 2.0);
    assert!(there["round_trip_ms"].as_f64() >= Some(2e3 * DELAY.as_secs_f64()), "{there}");
    let [loss, latency] = list(&report["limits"]) else { panic!("{report:#}") };
    assert_eq!(json!([loss["exceeded"], latency["exceeded"]]), json!([true, false]));
    assert!((loss["measured"].as_f64().unwrap() - 200.0 / sent).abs() < 1e-9, "{loss}");
    hold_to_schema("report", &[report, json_of(&INCIDENTS.outage, &[])?])
}

#[test]
fn the_exit_code_changes_only_past_a_limit() -> Result<()> {
    let Incidents { distant, lossy, .. } = &*INCIDENTS;
    for (incident, option, value, is_exceeded) in [
        (lossy, "--max-loss", "1%", true),
        (lossy, "--max-loss", "50%", false),
        (distant, "--max-loss", "0%", false),
        (distant, "--max-latency", "20ms", true),
        (distant, "--max-latency", "10000ms", false),
    ] {
        let check = as_check(incident, "allowed")?;
        for (input, format) in
            [incident, &check].into_iter().flat_map(|it| ["text", "json", "html", "junit"].map(|to| (it, to)))
        {
            let (code, output) = run(input, &[option, value, "-o", format])?;
            assert_eq!(code, i32::from(is_exceeded), "{option} {value} -o {format}: {output}");
            assert_eq!(output.contains(&format!("exceeds {option} {value}")), is_exceeded, "{output}");
            assert_eq!(output.contains("<failure"), is_exceeded && format == "junit", "{output}");
        }
    }
    let (_, text) = run(distant, &["--max-latency", "20ms"])?;
    assert!(text.starts_with('✗') && !text.contains('✓') && text.contains("(3 degraded)"), "{text}");
    Ok(())
}

#[test]
fn one_node_measures_loss_by_its_retransmissions() -> Result<()> {
    let client_side = Incident(INCIDENTS.lossy.0.join("a.podpath"));
    let (code, text) = run(&client_side, &["--max-loss", "1%"])?;
    assert!(code == 1 && text.contains("sent again"), "{text}");
    Ok(())
}

#[test]
fn a_limit_that_cannot_be_measured_says_so() -> Result<()> {
    let report = json_of(&Incident(golden("canal-incident")), &["--max-latency", "1ms"])?;
    let limit = &report["limits"][0];
    assert_eq!(json!([limit["measured"], limit["exceeded"]]), json!([null, false]));
    assert!(limit["summary"].to_string().contains("not tested"), "{limit}");
    Ok(())
}

#[test]
fn a_bad_limit_is_refused_with_an_example() -> Result<()> {
    for (option, values, example) in [
        ("--max-loss", &["1", "0.5", "101%", "-1%", "NaN%", "%", ""][..], "1%"),
        ("--max-latency", &["50", "0ms", "-5ms", "fast", ""], "50ms"),
    ] {
        for value in values {
            assert_refused(&plain().run(None, &["report", ".", option, value])?, &[option, example]);
        }
    }
    Ok(())
}

#[test]
fn a_live_trace_keeps_the_limits_too() -> Result<()> {
    let pair = Pair::up()?;
    pair.lab.wire()?.set(delayed());
    let port = OPEN.to_string();
    let trace =
        plain().trace(pair.lab.at("a")?, &["--port", &port, "--max-latency", "20ms", "-o", "json"])?;
    pair.call(OPEN, Seen::Answered)?;
    let run = trace.stop()?;
    let report = run.json()?;
    assert_eq!((run.status.code(), &report["limits"][0]["exceeded"]), (Some(1), &json!(true)), "{report:#}");
    assert!(report["flows"][0]["verdict"]["degraded"].is_object(), "{report:#}");
    hold_to_schema("report", &[report])
}

#[test]
fn a_checks_cell_shows_a_degraded_connection() -> Result<()> {
    let check = as_check(&INCIDENTS.lossy, "allowed")?;
    let (code, text) = run(&check, &[])?;
    assert!(
        code == 0 && text.starts_with('!') && text.contains("! degraded") && !text.contains('✓'),
        "{text}"
    );
    assert!(run(&check, &["-o", "junit"])?.1.contains("with packet loss"));
    let report = json_of(&check, &["--max-loss", "1%"])?;
    assert_eq!(report["check"]["result"], "failed");
    hold_to_schema("check", &[report])
}

#[test]
fn a_packets_comment_says_that_its_flow_was_degraded() -> Result<()> {
    if has("tshark") {
        let file = INCIDENTS.lossy.save("pcapng", "report.pcapng")?;
        let mut tshark = std::process::Command::new("tshark");
        let read = tshark.args(["-n", "-T", "fields", "-e", "frame.comment", "-r"]).arg(file).output()?;
        let comments = String::from_utf8(read.stdout)?;
        let kinds: BTreeSet<bool> = comments.lines().map(|line| line.contains("Degraded: ")).collect();
        assert_eq!(kinds.len(), 2, "{comments}");
    }
    Ok(())
}

#[test]
fn the_page_shows_the_loss_and_the_times_on_the_path() -> Result<()> {
    let Some(mut page) = html::open(&INCIDENTS.lossy, "report.html")? else { return Ok(()) };
    assert!(page.shown("h1")?[0].starts_with('!'));
    assert_eq!(page.shown("#matrix td")?, ["! degraded 2 of 3"]);
    assert!(page.shown(".fault")?.concat().contains("Fix"));
    assert!(page.shown("#paths .unsure td")?[2].starts_with("2 ("));
    let times = page.shown(".flow svg .time")?.join("; ");
    assert!(["round trip", "median", "+"].iter().all(|words| times.contains(words)), "{times}");
    assert_eq!(page.shown("[data-chart=loss] .bar")?.len(), 2);
    page.eval("document.querySelector('[value=degraded]').click()")?;
    assert_eq!(page.shown(".flow")?.len(), 1);
    html::assert_undisturbed(&page);
    Ok(())
}

#[test]
fn a_fault_that_comes_and_goes_is_named_and_drawn() -> Result<()> {
    let report = json_of(&INCIDENTS.outage, &[])?;
    let comparison = &report["comparisons"][0];
    let facts = json!([comparison["failed"], comparison["delivered"], comparison["differences"][0]["field"]]);
    assert_eq!(facts, json!([6, 16, "start_time"]), "{comparison:#}");
    let summary = comparison["summary"].as_str().unwrap();
    assert!(run(&INCIDENTS.outage, &[])?.1.contains(summary));

    let Some(mut page) = html::open(&INCIDENTS.outage, "report.html")? else { return Ok(()) };
    assert!(page.shown(".fault")?.concat().contains(summary));
    let mut bars: Vec<String> = serde_json::from_value(
        page.eval("[...document.querySelectorAll('[data-chart=flows] .bar')].map(it => it.classList[1])")?,
    )?;
    bars.dedup();
    // An interval that has both draws its failures first.
    assert!(bars.starts_with(&["good".into(), "bad".into()]) && bars.ends_with(&["good".into()]), "{bars:?}");
    html::is_readable_in_each_medium(&mut page)
}
