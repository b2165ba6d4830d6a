//! The kernel is the oracle for replay. Random rulesets are loaded with the real tools and dumped again; random
//! packets go through them; and the kernel's own trace must end as replay says, at the same rule.
//!
//! `PODPATH_ORACLE_SEEDS=FIRST..END` runs those rulesets in each test, each with 20 packets and their answers.

mod forms;
mod generator;
mod iptables;
mod nftables;
mod node;
mod packet;
mod trace;
mod trial;

use std::collections::BTreeMap;
use std::ops::Range;

use podpath_lab::Missing;
use podpath_netfilter::Backend;

#[derive(Debug, Default)]
struct Tally {
    cases: usize,
    discarded: usize,
    /// Replay gave one ending.
    certain: usize,
    /// Replay also listed the very rules that the kernel traced.
    same_steps: usize,
    settled_by_counters: usize,
    /// For each other form of the rules: the cases that it could follow, and those in which it gave the same result.
    forms: BTreeMap<forms::Form, (usize, usize)>,
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("PODPATH_ORACLE_SEEDS") else { return 0..12 };
    let (first, end) = text.split_once("..").expect("PODPATH_ORACLE_SEEDS is FIRST..END");
    first.parse().expect("a first seed")..end.parse().expect("an end")
}

fn agrees(backends: &[Backend]) {
    if !nix::unistd::geteuid().is_root() || !std::path::Path::new("/dev/net/tun").exists() {
        return podpath_tests::skip("root and /dev/net/tun");
    }
    let (mut tally, mut failed) = (Tally::default(), Vec::new());
    for seed in seeds() {
        match trial::OracleCase::run(seed, backends, &mut tally) {
            Ok(()) => {}
            Err(error) => match error.downcast_ref::<Missing>() {
                Some(Missing(what)) => return podpath_tests::skip(what),
                None => {
                    println!("==== seed {seed} of {backends:?}: {error:#}");
                    failed.push(seed);
                }
            },
        }
    }
    println!("{backends:?}: {tally:?}");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    // Replay must not get by on doubt, nor the test on packets that all meet one fate.
    if seeds().count() >= 12 {
        assert!(tally.certain * 4 >= tally.cases * 3 && tally.same_steps * 3 >= tally.certain);
        assert!((tally.cases / 8..tally.cases * 7 / 8).contains(&tally.discarded));
        for (form, (cases, as_sure)) in tally.forms {
            assert!(as_sure * 100 >= cases * form.least_percent(), "{form:?} leaves too much open");
        }
    }
}

#[test]
fn iptables_legacy() {
    agrees(&[Backend::IptablesLegacy]);
}

#[test]
fn iptables_nft() {
    agrees(&[Backend::IptablesNft]);
}

#[test]
fn native_nftables() {
    agrees(&[Backend::Nftables]);
}

#[test]
fn all_backends_together() {
    agrees(&[Backend::IptablesLegacy, Backend::IptablesNft, Backend::Nftables]);
}
