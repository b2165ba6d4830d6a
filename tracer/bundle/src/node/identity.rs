//! Which machine a folder of outputs is of.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use podpath_recording::TABLE_MAIN;

use super::{Node, topology};
use crate::layout::Collector;
use crate::output::{Output, Outputs};

/// How the name of Rancher's folder ends.
const RANCHER_TIME: &str = "-%Y-%m-%d_%H_%M_%S";
const RANCHER_TIME_LENGTH: usize = "-2000-01-01_00_00_00".len();

pub struct Identity {
    pub hostname: Option<String>,
    pub folder: String,
    /// By the node's own clock, give or take its time zone.
    pub collected_at: Option<Timestamp>,
    /// Those of the devices that have a default route.
    addresses: Vec<IpAddr>,
}

impl Identity {
    pub fn of(outputs: &Outputs, root: &str, collectors: &BTreeSet<Collector>) -> Result<Self> {
        ensure!(
            !is_obfuscated(outputs),
            "the addresses in {root} were replaced by words, as the logs collector does with -o, so no route or rule can \
             be matched. Collect it again without -o; or record the node with `podpath trace`, and send what `podpath \
             redact` makes of that"
        );
        let (above, folder) = root.rsplit_once('/').unwrap_or(("", root));
        let timed = folder.split_at_checked(folder.len().saturating_sub(RANCHER_TIME_LENGTH));
        let timed = timed.and_then(|(host, time)| Some((host, DateTime::strptime(RANCHER_TIME, time).ok()?)));
        let usable = |output: Output| outputs.get(&output).filter(|text| Node::can_use(&output, text));
        let is_named_after_node = collectors.contains(&Collector::CalicoCluster) && above.ends_with("/nodes");
        let hostname = (usable(Output::Hostname).map(|text| text.trim()))
            .or_else(|| usable(Output::Uname)?.split(' ').nth(1))
            .or(timed.map(|(host, _)| host))
            .or(is_named_after_node.then_some(folder));

        let snapshot = topology(outputs);
        let defaults =
            snapshot.routes.iter().filter(|it| it.table == TABLE_MAIN && it.destination.prefix_len() == 0);
        let uplinks: Vec<_> = defaults.flat_map(|route| &route.next_hops).map(|hop| hop.device).collect();
        Ok(Self {
            hostname: hostname.map(str::to_owned),
            folder: folder.to_owned(),
            collected_at: timed.and_then(|(_, time)| TimeZone::UTC.to_timestamp(time).ok()),
            addresses: snapshot.addresses_on(|link| uplinks.contains(&link.index)),
        })
    }

    /// Two nodes may have one name or one address by mistake, so what is known of both must agree. An address alone
    /// counts only between the files of two collectors.
    pub fn is_same_machine(&self, other: &Self, collectors_differ: bool) -> bool {
        let shares_address = self.addresses.iter().any(|address| other.addresses.contains(address));
        match self.hostname.as_deref().zip(other.hostname.as_deref()) {
            Some((own, theirs)) => {
                let is_short_for = |short: &str, long: &str| {
                    [Some(long), long.split('.').next()]
                        .into_iter()
                        .flatten()
                        .any(|it| it.eq_ignore_ascii_case(short))
                };
                (is_short_for(own, theirs) || is_short_for(theirs, own))
                    && (shares_address || self.addresses.is_empty() || other.addresses.is_empty())
            }
            None => shares_address && collectors_differ,
        }
    }

    pub fn complete(&mut self, other: Self) {
        self.hostname = self.hostname.take().or(other.hostname);
        self.collected_at = other.collected_at.or(self.collected_at);
        self.addresses.extend(other.addresses);
    }
}

/// Rancher's collector keeps an address's first number, as in `inet 10.gladly.heron.brave/24`.
fn is_obfuscated(outputs: &Outputs) -> bool {
    let is_words = |word: &str| {
        let mut parts = word.split('/').next().unwrap_or_default().split('.');
        parts.next().is_some_and(|first| first.parse::<u8>().is_ok())
            && parts.filter(|part| part.starts_with(|c: char| c.is_ascii_alphabetic())).count() == 3
    };
    let listings =
        outputs.iter().filter(|(output, _)| matches!(output, Output::Links { .. } | Output::Routes { .. }));
    listings.flat_map(|(_, text)| text.split_whitespace()).any(is_words)
}
