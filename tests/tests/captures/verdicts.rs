//! What captures prove of real traffic: alone, together, and beside a trace.

use std::sync::LazyLock;

use anyhow::Result;
use podpath_tests::pair::{list, plain};

use crate::session::{ONE_WAY_DELAY, OVERLAY, ROUTED, Session, port};
use crate::{brief, flow, report, run};

fn sessions() -> impl Iterator<Item = &'static Session> {
    // Both labs run at once.
    std::thread::scope(|scope| {
        scope.spawn(|| LazyLock::force(&OVERLAY));
        LazyLock::force(&ROUTED);
    });
    OVERLAY.iter().chain(&*ROUTED)
}

fn assert_verdicts(files: &str, expected: &[(u16, &str)]) -> Result<()> {
    for session in sessions() {
        let report = report(&session.files(files))?;
        for &(sport, verdict) in expected {
            let flow = flow(&report, sport);
            assert_eq!(brief(flow), verdict, "{files}: {flow:#}");
        }
    }
    Ok(())
}

#[test]
fn two_captures_name_the_last_place_and_prove_only_some_losses() -> Result<()> {
    let expected = [
        (port::HEALTHY, "delivered - b"),
        (port::IPV6, "delivered - b"),
        (port::DNS, "delivered - b"),
        (port::FRAGMENTS, "delivered - b"),
        (port::LOSSY, "delivered - b"),
        (port::REFUSED, "refused - b"),
        (port::UDP_REFUSED, "refused - b"),
        (port::DROPPED, "unknown - b"),
        (port::LOST, "lost - a"),
        (port::REPLY_LOST, "lost - b"),
        (port::BLOCKED, "unknown - a"),
        (port::MUTE, "unanswered application b"),
        (port::RESET, "refused middlebox a"),
    ];
    for files in ["nic", "any", "nic/a.pcap dumpcap/b.pcapng", "any/a.pcap nic/b.pcap pod/client.pcap"] {
        assert_verdicts(files, &expected)?;
    }
    Ok(())
}

#[test]
fn one_capture_never_calls_a_packet_lost_or_dropped() -> Result<()> {
    for (file, name) in [("nic/a.pcap", "a"), ("any/a.pcap", "a"), ("pod/client.pcap", "client")] {
        let unknown = format!("unknown - {name}");
        let unanswered =
            [port::DROPPED, port::LOST, port::REPLY_LOST, port::BLOCKED].map(|it| (it, &*unknown));
        assert_verdicts(file, &unanswered)?;
        let answered =
            [(port::HEALTHY, "delivered - -"), (port::REFUSED, "refused - -"), (port::RESET, "refused - -")];
        assert_verdicts(file, &answered)?;
    }
    let at_the_server = [(port::DROPPED, "unknown - b"), (port::REPLY_LOST, "unknown - b")];
    assert_verdicts("nic/b.pcap", &at_the_server)
}

#[test]
fn a_capture_of_one_direction_blames_nobody_for_the_other() -> Result<()> {
    let alone =
        [(port::HEALTHY, "delivered - -"), (port::LOSSY, "delivered - -"), (port::MUTE, "unknown - a")];
    assert_verdicts("out/a.pcap", &alone)?;
    let with_b =
        [(port::HEALTHY, "delivered - b"), (port::REFUSED, "refused - b"), (port::REPLY_LOST, "unknown - b")];
    assert_verdicts("out/a.pcap nic/b.pcap", &with_b)
}

#[test]
fn a_trace_keeps_its_cause_and_a_capture_adds_what_it_saw() -> Result<()> {
    let far_traced = [
        (port::HEALTHY, "delivered - b"),
        (port::REFUSED, "refused no_listener b"),
        (port::DROPPED, "dropped firewall b"),
        (port::LOST, "lost - a"),
        (port::BLOCKED, "lost - a"),
        (port::RESET, "refused middlebox a"),
    ];
    assert_verdicts("nic/a.pcap trace/b.podpath", &far_traced)?;
    let near_traced = [
        (port::HEALTHY, "delivered - b"),
        (port::DROPPED, "unknown - b"),
        (port::LOST, "lost - a"),
        (port::BLOCKED, "unknown - a"),
        (port::REFUSED, "refused - b"),
        // Both ends got a reset, and the trace proves that the server's was forged.
        (port::RESET, "refused middlebox b"),
    ];
    assert_verdicts("trace/a.podpath nic/b.pcap", &near_traced)?;
    for session in sessions() {
        let mixed = report(&session.files("nic/a.pcap trace/b.podpath"))?;
        let first_hop = &flow(&mixed, port::DROPPED)["hops"][0];
        assert_eq!((&first_hop["node"], &first_hop["event"]), (&"a".into(), &"seen".into()));
        // Captures of the traced nodes themselves add nothing.
        let (traced, both) = (report(&session.files("trace"))?, report(&session.files("trace nic"))?);
        assert_eq!(traced["flows"], both["flows"]);
    }
    Ok(())
}

#[test]
fn neither_the_clocks_nor_the_names_decide_the_order() -> Result<()> {
    for session in sessions() {
        let expected = report(&session.files("nic"))?;
        for (shift, name) in [("-3600.5", "0-early"), ("-0.015", "0-close"), ("86400", "late")] {
            run(session.folder(), &format!("editcap -t {shift} nic/b.pcap {name}.pcap"))?;
            let shifted = report(&session.files(&format!("nic/a.pcap {name}.pcap")))?;
            let verdicts =
                |report: &serde_json::Value| list(&report["flows"]).iter().map(brief).collect::<Vec<_>>();
            let renamed: Vec<_> = verdicts(&shifted).iter().map(|it| it.replace(name, "b")).collect();
            assert_eq!(renamed, verdicts(&expected), "{shift}");
        }
    }
    Ok(())
}

#[test]
fn a_capture_that_was_filtered_or_had_ended_proves_no_loss() -> Result<()> {
    let Some(session) = &*ROUTED else { return Ok(()) };
    let filters = [("other-port", "port 8081"), ("no-syn", "src port 8080"), ("ended", "-c 6")];
    for (name, filter) in filters {
        run(session.folder(), &format!("tcpdump -Z root -r nic/b.pcap -w {name}.pcap {filter}"))?;
        let report = report(&session.files(&format!("nic/a.pcap {name}.pcap")))?;
        assert_eq!(brief(flow(&report, port::LOST)), "unknown - a", "{name}");
        assert_eq!(flow(&report, port::HEALTHY)["verdict"]["outcome"], "delivered", "{name}");
    }
    run(session.folder(), "tcpdump -Z root -r nic/a.pcap -w firsts.pcap port 8085")?;
    assert_eq!(brief(flow(&report(&session.files("firsts.pcap"))?, port::FRAGMENTS)), "unknown - firsts");
    run(session.folder(), "tcpdump -Z root -r nic/b.pcap -w syns.pcap tcp[13]&2!=0")?;
    let report = report(&session.files("nic/a.pcap syns.pcap"))?;
    assert_eq!(brief(flow(&report, port::RESET)), "refused - -");
    assert!(
        list(&report["paths"]).iter().all(|path| path["sent"] == path["arrived"]),
        "{:#}",
        report["paths"]
    );
    Ok(())
}

#[test]
fn loss_is_the_wires_and_times_are_tsharks() -> Result<()> {
    for session in sessions() {
        let both = report(&session.files("nic"))?;
        let lossy = flow(&both, port::LOSSY);
        assert!(session.upload.lost > 0);
        assert_eq!(lossy["verdict"]["degraded"]["cause"], "packet_loss", "{lossy:#}");
        let path = list(&both["paths"]).iter().find(|path| path["from"] == "a").expect("a path from a");
        assert_eq!(
            path["sent"].as_u64().zip(path["arrived"].as_u64()).map(|(a, b)| a - b),
            Some(session.upload.lost)
        );
        assert!(lossy["timing"]["retransmissions"].as_u64() >= Some(session.upload.lost), "{lossy:#}");

        let filter = format!("tcp.srcport=={}&&tcp.analysis.initial_rtt", port::HEALTHY);
        let times = run(
            session.folder(),
            &format!("tshark -n -r nic/a.pcap -Y {filter} -T fields -e tcp.analysis.initial_rtt"),
        )?;
        let expected = 1000.0 * times.lines().next_back().unwrap_or_default().parse::<f64>()?;
        let measured = flow(&both, port::HEALTHY)["timing"]["round_trip_ms"].as_f64().unwrap_or_default();
        assert!((measured - expected).abs() < 0.002, "{measured} ms, and tshark has {expected}");
        assert!(measured >= 2000.0 * ONE_WAY_DELAY.as_secs_f64());
        // A packet that `-i any` shows on three devices was sent once.
        let any = report(&session.files("any/a.pcap"))?;
        assert_eq!(flow(&any, port::HEALTHY)["timing"]["retransmissions"], 0);
        assert_eq!(flow(&any, port::LOSSY)["timing"]["retransmissions"], lossy["timing"]["retransmissions"]);
    }
    Ok(())
}

#[test]
fn the_objects_name_the_pods() -> Result<()> {
    let Some(session) = &*OVERLAY else { return Ok(()) };
    let objects = session.folder().join("cluster.json");
    let run = plain().report(&session.files("nic/a.pcap"), Some(&objects), &["-o", "json"])?;
    assert_eq!(run.status.code(), Some(1));
    let report = run.json()?;
    assert_eq!(flow(&report, port::DROPPED)["server"]["pod"], "default/web");
    Ok(())
}
