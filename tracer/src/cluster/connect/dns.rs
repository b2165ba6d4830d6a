//! DNS queries to one server: a single one over UDP or TCP, or a lookup along the client's search path.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use simple_dns::rdata::{OPT, OPTCode, RData};
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};
use socket2::{Socket, Type};

use super::datagram::exchange_with_retries;
use super::socket::{self, OrOutcome};
use super::stream::Stream;
use super::{milliseconds, random_id};
use podpath_analysis::diagnose::check::{ClientResult, ConnectOutcome, Destination};

const EDNS_PADDING: u16 = 12;
/// What Go's resolver offers.
const EDNS_SIZE: u16 = 1232;

/// At least `size` bytes. Without a name it asks for the root's servers, which any DNS server has some answer to.
pub fn query(name: Option<&str>, kind: TYPE, size: usize) -> OrOutcome<Vec<u8>> {
    let mut packet = Packet::new_query(random_id());
    packet.set_flags(PacketFlag::RECURSION_DESIRED);
    let kind = if name.is_some() { kind } else { TYPE::NS };
    let name = Name::new_unchecked(name.unwrap_or_default());
    packet.questions.push(Question::new(name, kind.into(), CLASS::IN.into(), false));
    let padding =
        (size > 0).then(|| OPTCode { code: EDNS_PADDING, data: vec![0; size.saturating_sub(30)].into() });
    *packet.opt_mut() =
        Some(OPT { opt_codes: padding.into_iter().collect(), udp_packet_size: EDNS_SIZE, version: 0 });
    packet
        .build_bytes_vec()
        .map_err(|error| ConnectOutcome::NotTried(format!("cannot write the DNS query: {error}")))
}

/// The queries are small, because servers may ignore a padded one. DNS over TCP tries the full size.
pub fn over_udp(
    destination: &Destination,
    timeout: Duration,
    seen: &mut ClientResult,
) -> OrOutcome<ConnectOutcome> {
    let (socket, began) = (socket::open(destination.address, Type::DGRAM, None, seen)?, Instant::now());
    let ending = match destination.search.is_empty() {
        true => {
            evaluate(destination, &ask(&socket, destination.question.as_deref(), TYPE::A, timeout)?, seen)
        }
        false => look_up(&socket, destination, timeout, seen)?,
    };
    seen.steps.dns_ms = Some(milliseconds(began.elapsed()));
    Ok(ending)
}

pub fn over_tcp(
    stream: &mut Stream,
    destination: &Destination,
    seen: &mut ClientResult,
) -> OrOutcome<ConnectOutcome> {
    let query = query(destination.question.as_deref(), TYPE::A, stream.full_size())?;
    stream.send(&[&(query.len() as u16).to_be_bytes(), &query[..]].concat());
    let mut answer = Vec::new();
    let waited = stream.receive(|more| {
        answer.extend(more);
        answer
            .split_first_chunk()
            .is_some_and(|(length, rest)| rest.len() >= u16::from_be_bytes(*length).into())
    })?;
    seen.steps.answer_ms = Some(waited.ok_or_else(|| stream.failure())?);
    let answer = answer.get(2..).unwrap_or_default();
    stream.full_request |= is_answer_to(&query, answer);
    Ok(evaluate(destination, answer, seen))
}

fn is_answer_to(query: &[u8], answer: &[u8]) -> bool {
    answer.get(..2) == query.get(..2)
}

fn ask(socket: &Socket, name: Option<&str>, kind: TYPE, timeout: Duration) -> OrOutcome<Vec<u8>> {
    let query = query(name, kind, 0)?;
    let answer =
        exchange_with_retries(socket, timeout, |_| Ok(query.clone()), |answer| is_answer_to(&query, answer))?;
    answer.ok_or(ConnectOutcome::TimedOut)
}

fn parse(answer: &[u8]) -> OrOutcome<Packet<'_>> {
    let packet = Packet::parse(answer).ok().filter(|packet| packet.has_flags(PacketFlag::RESPONSE));
    packet.ok_or_else(|| ConnectOutcome::ServerFailure("with something other than DNS".into()))
}

fn server_failure(code: RCODE, name: &str) -> Option<ConnectOutcome> {
    let words = match code {
        RCODE::NoError | RCODE::NameError => return None,
        RCODE::ServerFailure => format!("SERVFAIL for {name}"),
        RCODE::Refused => format!("REFUSED for {name}"),
        other => format!("with DNS error {} for {name}", other as u16),
    };
    Some(ConnectOutcome::ServerFailure(words))
}

fn evaluate(destination: &Destination, answer: &[u8], seen: &mut ClientResult) -> ConnectOutcome {
    let code = match parse(answer) {
        Ok(packet) => packet.rcode(),
        Err(failure) => return failure,
    };
    let Some(name) = &destination.question else { return ConnectOutcome::Answered };
    // The cluster's domain may have been guessed wrong.
    seen.remark = (code == RCODE::NameError).then(|| format!("answered NXDOMAIN for {name}"));
    server_failure(code, name).unwrap_or(ConnectOutcome::Answered)
}

/// As glibc does, it goes on along the search path after an error, and gives up at the first silence.
fn look_up(
    socket: &Socket,
    destination: &Destination,
    timeout: Duration,
    seen: &mut ClientResult,
) -> OrOutcome<ConnectOutcome> {
    let kinds = if destination.address.is_ipv4() { [TYPE::A, TYPE::AAAA] } else { [TYPE::AAAA, TYPE::A] };
    let (deadline, mut ending) = (Instant::now() + 3 * timeout, ConnectOutcome::NoSuchName);
    for name in &destination.search {
        for kind in kinds {
            if Instant::now() >= deadline {
                return Err(ConnectOutcome::TimedOut);
            }
            let answer = ask(socket, Some(name), kind, timeout)?;
            let packet = parse(&answer)?;
            seen.addresses = packet.answers.iter().filter_map(|record| address(&record.rdata)).collect();
            if !seen.addresses.is_empty() {
                return Ok(ConnectOutcome::Answered);
            }
            if packet.has_flags(PacketFlag::TRUNCATION) {
                return Ok(ConnectOutcome::NotTried(format!("the answer for {name} is too large for UDP")));
            }
            ending = server_failure(packet.rcode(), name).unwrap_or(ending);
            if packet.rcode() != RCODE::NoError {
                break;
            }
        }
    }
    Ok(ending)
}

fn address(data: &RData<'_>) -> Option<IpAddr> {
    match data {
        RData::A(record) => Some(record.address.to_be_bytes().into()),
        RData::AAAA(record) => Some(record.address.to_be_bytes().into()),
        _ => None,
    }
}
