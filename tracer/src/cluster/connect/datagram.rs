//! UDP and ICMP: a datagram to a port of unknown protocol, and a ping.

use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use socket2::{Protocol, Socket, Type};

use super::milliseconds;
use super::socket::{self, OrOutcome, is_timeout, not_tried, refused};
use crate::os;
use podpath_analysis::diagnose::check::{ClientResult, ConnectOutcome, Destination};

const TRIES: u32 = 3;
/// Loopback would take 64 KiB.
const MAX_MTU: usize = 9216;
/// How long to wait for an answer or an ICMP error from a port that need not answer.
const UDP_WAIT: Duration = Duration::from_millis(400);

/// For whoever reads it in a capture or a log.
fn marker_payload(size: usize) -> Vec<u8> {
    let mut text = b"podpath check".to_vec();
    text.resize(size.saturating_sub(1).max(text.len()), b' ');
    text.push(b'\n');
    text
}

pub fn udp(
    destination: &Destination,
    mtu_at_most: Option<usize>,
    seen: &mut ClientResult,
) -> OrOutcome<ConnectOutcome> {
    let socket = socket::open(destination.address, Type::DGRAM, None, seen)?;
    let full = socket::max_payload(&socket, destination.address, mtu_at_most.unwrap_or(MAX_MTU))?;
    let mut answered = false;
    for size in [0, full] {
        let began = Instant::now();
        answered = exchange(&socket, &marker_payload(size), UDP_WAIT, |_| true)?.is_some();
        seen.steps.answer_ms = answered.then(|| milliseconds(began.elapsed()));
    }
    seen.full_request = answered;
    Ok(if answered { ConnectOutcome::Answered } else { ConnectOutcome::Sent })
}

pub fn echo(
    destination: &Destination,
    timeout: Duration,
    seen: &mut ClientResult,
) -> OrOutcome<ConnectOutcome> {
    static PINGS: AtomicU16 = AtomicU16::new(0);
    let id =
        (std::process::id() as u16).wrapping_mul(1024).wrapping_add(PINGS.fetch_add(1, Ordering::Relaxed));
    let v4 = destination.address.is_ipv4();
    let (protocol, request, reply) = if v4 { (Protocol::ICMPV4, 8, 0) } else { (Protocol::ICMPV6, 128, 129) };
    let socket = socket::open(destination.address, Type::RAW, Some(protocol), seen)?;
    seen.source.iter_mut().for_each(|source| source.set_port(id));

    let [high, low] = id.to_be_bytes();
    for (round, mtu_at_most, unanswered) in
        [(0, 0, ConnectOutcome::TimedOut), (1, MAX_MTU, ConnectOutcome::Stalled)]
    {
        let ping = |attempt: u32| {
            let body = marker_payload(socket::max_payload(&socket, destination.address, mtu_at_most)?);
            let mut packet = [&[request, 0, 0, 0, high, low, round, attempt as u8], &body[..]].concat();
            // The kernel computes the ICMPv6 checksum itself.
            let sum = if v4 { pnet::util::checksum(&packet, 1) } else { 0 };
            packet.splice(2..4, sum.to_be_bytes());
            Ok(packet)
        };
        let is_reply = |packet: &[u8]| {
            let header = packet.first().filter(|_| v4).map_or(0, |byte| usize::from(byte & 15) * 4);
            let icmp = packet.get(header..).unwrap_or_default();
            icmp.first() == Some(&reply) && icmp.get(4..7) == Some(&[high, low, round])
        };
        let began = Instant::now();
        exchange_with_retries(&socket, timeout, ping, is_reply)?.ok_or(unanswered)?;
        seen.steps.answer_ms = Some(milliseconds(began.elapsed()));
    }
    (seen.full_request, seen.full_reply) = (true, true);
    Ok(ConnectOutcome::Answered)
}

pub fn exchange_with_retries(
    socket: &Socket,
    timeout: Duration,
    question: impl Fn(u32) -> OrOutcome<Vec<u8>>,
    is_answer: impl Fn(&[u8]) -> bool,
) -> OrOutcome<Option<Vec<u8>>> {
    for attempt in 0..TRIES {
        if let Some(answer) = exchange(socket, &question(attempt)?, timeout / TRIES, &is_answer)? {
            return Ok(Some(answer));
        }
    }
    Ok(None)
}

fn exchange(
    socket: &Socket,
    packet: &[u8],
    limit: Duration,
    is_answer: impl Fn(&[u8]) -> bool,
) -> OrOutcome<Option<Vec<u8>>> {
    socket.set_write_timeout(Some(limit)).map_err(not_tried)?;
    socket.send(packet).map_err(refused)?;
    let (deadline, mut buffer) = (Instant::now() + limit, vec![0; MAX_MTU]);
    // The wait is in whole milliseconds.
    while let Some(left) = deadline.checked_duration_since(Instant::now()).filter(|left| left.as_millis() > 0)
    {
        match socket::read(socket, &mut buffer, left).map(|length| buffer.get(..length).unwrap_or_default()) {
            Ok(answer) if is_answer(answer) => return Ok(Some(answer.to_vec())),
            // "Too big" is how a healthy path tells its MTU.
            Err(error) if !is_timeout(&error) && error.raw_os_error() != Some(os::MESSAGE_TOO_BIG) => {
                return Err(refused(error));
            }
            _ => {}
        }
    }
    Ok(None)
}
