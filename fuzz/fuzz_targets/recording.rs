//! A recording. An input that is not zstd is taken for the stream inside one, since hardly any mutation of a
//! compressed file gets past its checksum. So seed it with `zstd -dc FILE.podpath` too.

#![no_main]

use podpath_netfilter::Ruleset;
use podpath_recording::{Reader, Record, RouteQuery};

const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file =
        if bytes.starts_with(ZSTD) { bytes.to_vec() } else { zstd::bulk::compress(bytes, -5).unwrap() };
    let mut rules = None;
    for record in Reader::bounded(file.as_slice()).into_iter().flatten() {
        if let Ok(Record::Snapshot(snapshot)) = record {
            snapshot.route(&RouteQuery::to([10, 42, 0, 7].into()));
            rules = snapshot.firewall.as_ref().map(|it| Ruleset::from_firewall_reusing(it, rules.as_ref()));
        }
    }
});
