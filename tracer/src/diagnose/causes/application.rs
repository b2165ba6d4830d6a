//! `application`: the request arrived and the server said nothing.

use std::time::Duration;

use crate::diagnose::finding::Finding;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::{Fate, Flow, Trail};
use crate::recording::Proto;

pub fn explain(flow: &Flow<'_>, trail: &Trail<'_>, waited: Duration, gave_up: bool) -> Finding {
    let tuple = trail.last().packet.tuple;
    let (server, waited) = (words::destination(tuple), words::seconds(waited));
    let translated = tuple.destination() != flow.tuple().destination();
    let (what, advice) = match tuple.proto {
        Proto::TCP => (
            "the server took the connection and the client's data, and sent nothing back",
            "Look at the server process: its logs, and what it is waiting for.",
        ),
        Proto::UDP => (
            "the DNS query reached the server, and no answer was sent",
            "Look at the DNS server's logs, and at its way to its own upstream servers.",
        ),
        _ => (
            "the echo request arrived, and no reply was sent",
            "See whether it ignores pings: net.ipv4.icmp_echo_ignore_all, net.ipv6.icmp.echo_ignore_all.",
        ),
    };
    let evidence = if trail.fate == Fate::Arrived { Evidence::Observed } else { Evidence::Inferred };
    let proof = match flow.tuple().proto {
        Proto::TCP => {
            "The handshake completed and the data was acknowledged, so the network is not at fault."
        }
        _ => "The packet got there, so the network is not at fault.",
    };
    Finding::new(Cause::Application, evidence, what)
        .noting(translated.then(|| format!("The server is {server}.")))
        .because(proof)
        .because(match gave_up {
            true => format!("The client gave up after {waited}."),
            false => format!("Nothing had come {waited} later, when the recording ends."),
        })
        .advising(advice)
}
