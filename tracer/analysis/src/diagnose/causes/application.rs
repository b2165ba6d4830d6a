//! `application`: the request arrived and the server said nothing.

use std::time::Duration;

use crate::Finding;
use crate::diagnose::progress::Silence;
use crate::diagnose::{Cause, Evidence, words};
use crate::path::{Fate, Flow, Trail};
use podpath_recording::Proto;

pub fn explain(flow: &Flow<'_>, trail: &Trail<'_>, waited: Duration, silence: Silence) -> Finding {
    let tuple = trail.last().packet.tuple;
    let (server, waited) = (words::destination(tuple), words::seconds(waited));
    let translated = tuple.destination() != flow.tuple().destination();
    let (what, advice) = match tuple.proto {
        _ if silence == Silence::NotReading => (
            "the server stopped reading the client's data, and its receive window stayed full",
            "Check the server process: its logs, and what it is waiting for.",
        ),
        _ if silence == (Silence::GaveUp { answered_before: true }) => (
            "the server answered earlier on this connection, and was then silent after the client's last request",
            "Check the server process: its logs, and what it is waiting for.",
        ),
        _ if silence == Silence::LateDatagram => (
            "the DNS server answered only when the client had given up",
            "Check the DNS server's load and logs, and how long its upstream servers take.",
        ),
        Proto::TCP => (
            "the server accepted the connection and the client's data, but sent nothing back",
            "Check the server process: its logs, and what it is waiting for.",
        ),
        Proto::UDP => (
            "the DNS query reached the server, and no answer was sent",
            "Check the DNS server's logs, and whether it can reach its upstream servers.",
        ),
        _ => (
            "the echo request arrived, and no reply was sent",
            "Check whether it ignores pings: net.ipv4.icmp_echo_ignore_all, net.ipv6.icmp.echo_ignore_all.",
        ),
    };
    let evidence = if trail.fate == Fate::Arrived { Evidence::Observed } else { Evidence::Inferred };
    let proof = match flow.tuple().proto {
        Proto::TCP => {
            "The handshake completed and the data was acknowledged, so the network is not at fault."
        }
        _ => "The packet arrived, so the network is not at fault.",
    };
    Finding::new(Cause::Application, evidence, what)
        .noting(translated.then(|| format!("The server is {server}.")))
        .because(proof)
        .because(match silence {
            Silence::GaveUp { .. } | Silence::NotReading => format!("The client gave up after {waited}."),
            Silence::NoDatagram => {
                format!("There was still no answer when the recording ended, {waited} later.")
            }
            Silence::LateDatagram => {
                format!("The answer came after {waited}, and found the client's socket closed.")
            }
        })
        .fix_advice(advice)
}
