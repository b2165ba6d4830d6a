//! What the fuzzers share.
//!
//! `RUSTC_BOOTSTRAP=1 cargo fuzz run -s none -a nftables fuzz/corpus/nftables tests/tests/explain/dumps`

use podpath_netfilter::{ObservedDrop, Query, Ruleset, SavedFile, Tracking, Way, blame};
use podpath_recording::{CtState, Dump, DumpSource, Firewall, Proto, Snapshot, Tuple};

/// Reads the texts as `explain` does and as `report` does, and replays packets through what comes of it.
pub fn read_and_replay(dumps: &[(DumpSource, &[u8])], host: Option<&Snapshot>) {
    let dumps: Vec<Dump> = dumps
        .iter()
        .map(|&(source, bytes)| Dump { source, text: podpath_netfilter::decode(bytes).into() })
        .collect();
    let files: Vec<_> =
        dumps.iter().map(|dump| SavedFile { name: "it".into(), text: dump.text.printed() }).collect();
    let recorded = Ruleset::from_firewall(&Firewall { dumps, unread: Vec::new() });
    // The length picks the packet, so that one input has one result and the fuzzer can reach them all.
    let choice: usize = files.iter().map(|file| file.text.len()).sum();
    let saved = Ruleset::from_saved(&files, choice % 4 == 3).ok();
    for way in [Way::Received, Way::FromNode] {
        let query = Query { host, ..query(choice, way) };
        if let Some(saved) = &saved {
            assert!(!saved.replay(&query).endings.is_empty());
        }
        blame(saved.as_ref(), &recorded, &query, &ObservedDrop::default());
    }
}

fn query(choice: usize, way: Way) -> Query<'static> {
    let (src, dst) = if choice % 4 == 3 { ("fd00::1", "fd00:1::2") } else { ("10.42.81.192", "10.42.0.7") };
    let proto = [Proto::TCP, Proto::UDP, Proto::ICMP][choice % 3];
    let tuple =
        Tuple { proto, src: src.parse().unwrap(), sport: 40112, dst: dst.parse().unwrap(), dport: 80 };
    Query {
        input: (!choice.is_multiple_of(5)).then_some("eth0"),
        sport_known: !choice.is_multiple_of(7),
        tracking: if choice % 11 > 1 { Tracking::State(CtState::New) } else { Tracking::Unknown },
        ..Query::new(tuple, way)
    }
}
