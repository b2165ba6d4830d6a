//! What the connections that worked still did not show.

use std::collections::{BTreeMap, BTreeSet};

use super::{AppProtocol, Attempt, Chain, ClientResult, ConnectOutcome, Log, Trust};
use crate::diagnose::words;
use crate::prose::list;

pub fn note(log: &mut Log) {
    let answered = || log.attempts.iter().filter(|attempt| attempt.seen.ending == ConnectOutcome::Answered);
    let could_prove = |Attempt { destination, .. }: &Attempt| {
        let is_small = destination.app_protocol == AppProtocol::Handshake || destination.role.is_resolver();
        !is_small && !destination.address.ip().is_loopback()
    };
    // One port that proves a size between two ends proves it for their other ports.
    let unproved = |proves: fn(&ClientResult) -> bool| {
        let ends = |attempt: &Attempt| (attempt.client.clone(), attempt.destination.address.ip());
        let proved: BTreeSet<_> = answered().filter(|attempt| proves(&attempt.seen)).map(ends).collect();
        let open = answered().filter(|it| could_prove(it) && !proved.contains(&ends(it)));
        short_list(open.map(|attempt| attempt.destination.address.ip().to_string()).collect())
    };
    let requests = unproved(|seen| seen.full_request)
        .map(|to| format!("whether a full-size packet reaches {to}: nothing confirmed one"));
    let replies =
        unproved(|seen| seen.full_reply).map(|from| format!("full-size replies from {from}: none was seen"));

    let unverified =
        answered().filter(|it| lacks_verification(it)).map(|it| it.destination.name_or_address());
    let unverified = short_list(unverified.collect()).map(|servers| {
        format!(
            "who signed the certificates of {servers}: it is not known which authorities their clients trust"
        )
    });

    let mut remarks: BTreeMap<String, BTreeSet<String>> = BTreeMap::new();
    for attempt in &log.attempts {
        for remark in attempt.seen.remark.clone().into_iter().chain(certificate_remark(attempt)) {
            remarks.entry(remark).or_default().insert(attempt.destination.to_string());
        }
    }
    let remarks = remarks
        .into_iter()
        .filter_map(|(remark, destinations)| Some(format!("{} {remark}.", short_list(destinations)?)));
    log.notes.extend(remarks);
    log.not_tested.extend(requests.into_iter().chain(replies).chain(unverified));
}

fn lacks_verification(Attempt { destination, seen, .. }: &Attempt) -> bool {
    let is_verified = seen.certificate.as_ref().is_some_and(|it| it.chain != Chain::NotVerified);
    destination.app_protocol.has_tls() && !is_verified && !matches!(destination.tls.trust, Trust::Anything(_))
}

fn certificate_remark(attempt: &Attempt) -> Option<String> {
    const SOON_SECONDS: i64 = 14 * 24 * 3600;
    let seen = attempt.seen.certificate.as_ref()?;
    let (until, left) =
        (words::date(seen.leaf.not_after), seen.leaf.not_after.as_second() - seen.seen_at.as_second());
    match &attempt.destination.tls.trust {
        Trust::Anything(setting) if left < 0 => Some(format!(
            "sent a certificate that expired on {until}. Its caller does not verify it: {setting}"
        )),
        Trust::Anything(_) => None,
        _ => (0..SOON_SECONDS).contains(&left).then(|| format!("sent a certificate that expires on {until}")),
    }
}

pub fn short_list(names: BTreeSet<String>) -> Option<String> {
    (!names.is_empty()).then(|| list(&Vec::from_iter(names), 4))
}
