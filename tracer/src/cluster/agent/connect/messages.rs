//! The smallest requests that TLS, HTTP and DNS servers answer, padded to a size; and what their answers mean.

use std::hash::{BuildHasher, RandomState};

use podpath_analysis::diagnose::check::{AppProtocol, ClientResult, ConnectOutcome, Destination};

const TLS_ALERT: u8 = 21;
const TLS_HANDSHAKE: u8 = 22;
/// TLS 1.3's suites, and ECDHE with AES-GCM or ChaCha20.
const TLS_SUITES: [u16; 9] = [0x1301, 0x1302, 0x1303, 0xc02b, 0xc02f, 0xc02c, 0xc030, 0xcca9, 0xcca8];
const TLS_SIGNATURES: [u16; 7] = [0x0403, 0x0503, 0x0807, 0x0804, 0x0805, 0x0401, 0x0501];
/// X25519, P-256 and P-384.
const TLS_GROUPS: [u16; 3] = [29, 23, 24];

/// At least `size` bytes. Where the protocol is not known it is HTTP, which most servers answer or close the connection on.
pub fn request(destination: &Destination, size: usize) -> Vec<u8> {
    match destination.app_protocol {
        AppProtocol::Tls => client_hello(size),
        AppProtocol::DnsOverTcp => length_prefixed(&dns_query(destination, size)),
        _ => http_request(destination, size),
    }
}

/// For whoever reads it in a capture or a log.
pub fn marker_payload(size: usize) -> Vec<u8> {
    let mut text = b"podpath check".to_vec();
    text.resize(size.saturating_sub(1).max(text.len()), b' ');
    text.push(b'\n');
    text
}

fn http_request(destination: &Destination, size: usize) -> Vec<u8> {
    let mut request = format!(
        "GET / HTTP/1.1\r\nHost: {}\r\nUser-Agent: podpath\r\nConnection: close\r\n",
        destination.address
    );
    // Servers limit the length of one line.
    while request.len() < size {
        request += &format!("X-Padding: {}\r\n", "0".repeat((size - request.len()).min(900)));
    }
    (request + "\r\n").into()
}

/// The handshake is never completed, so the key is just random bytes.
fn client_hello(size: usize) -> Vec<u8> {
    let extension = |kind: u16, body: &[u8]| [&kind.to_be_bytes()[..], &length_prefixed(body)].concat();
    let key_share = [numbers(&TLS_GROUPS[..1]), length_prefixed(&random::<32>())].concat();
    let extensions = [
        extension(10, &length_prefixed(&numbers(&TLS_GROUPS))),
        extension(11, &[1, 0]),
        extension(13, &length_prefixed(&numbers(&TLS_SIGNATURES))),
        extension(43, &[4, 3, 4, 3, 3]),
        extension(51, &length_prefixed(&key_share)),
    ]
    .concat();
    let opening =
        [&[3, 3][..], &random::<32>(), &[0], &length_prefixed(&numbers(&TLS_SUITES)), &[1, 0]].concat();
    let padding = extension(21, &vec![0; size.saturating_sub(opening.len() + extensions.len())]);
    let hello = [opening, length_prefixed(&[extensions, padding].concat())].concat();
    [&[TLS_HANDSHAKE, 3, 1][..], &length_prefixed(&[&[1, 0][..], &length_prefixed(&hello)].concat())].concat()
}

/// For the destination's name; without one for the root's servers, which any DNS server has some answer to.
pub fn dns_query(destination: &Destination, size: usize) -> Vec<u8> {
    const RECURSIVE: u16 = 0x0100;
    let (address, name_servers, edns, padding) = (1, 2, 41, 12);
    let mut query = [random::<2>().to_vec(), numbers(&[RECURSIVE, 1, 0, 0, (size > 0).into()])].concat();
    for label in destination.question.iter().flat_map(|name| name.split('.')) {
        query.push(label.len() as u8);
        query.extend(label.bytes());
    }
    query.push(0);
    query.extend(numbers(&[if destination.question.is_some() { address } else { name_servers }, 1]));
    if size > 0 {
        let option =
            [numbers(&[padding]), length_prefixed(&vec![0; size.saturating_sub(query.len())])].concat();
        query.extend([vec![0], numbers(&[edns, 1232, 0, 0]), length_prefixed(&option)].concat());
    }
    query
}

/// Whether the answer is in the protocol of the request, and not a greeting that the server sends anyway.
pub fn is_same_protocol(app_protocol: AppProtocol, answer: &[u8]) -> bool {
    match app_protocol {
        AppProtocol::Tls => matches!(answer, [TLS_ALERT | TLS_HANDSHAKE, 3, ..]),
        AppProtocol::DnsOverTcp => {
            answer.get(4).is_some_and(|flags| flags & 0x80 != 0) && is_complete(app_protocol, answer)
        }
        _ => answer.starts_with(b"HTTP/1"),
    }
}

/// False while the answer itself says that more is to come.
pub fn is_complete(app_protocol: AppProtocol, answer: &[u8]) -> bool {
    let after = |bytes: &[u8], at: usize| {
        let length = u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?);
        Some(at + 2 + usize::from(length)).filter(|&end| end <= bytes.len())
    };
    match app_protocol {
        _ if answer.is_empty() => false,
        AppProtocol::DnsOverTcp => after(answer, 0).is_some(),
        _ if !is_same_protocol(app_protocol, answer) => true,
        AppProtocol::Tls => {
            let mut rest = answer;
            while let Some(next) = after(rest, 3).and_then(|end| rest.get(end..)) {
                rest = next;
            }
            rest.is_empty()
        }
        _ => {
            let Some(end) = answer.windows(4).position(|window| window == b"\r\n\r\n") else { return false };
            let (head, body) = answer.split_at(end + 4);
            let head = String::from_utf8_lossy(head).to_lowercase();
            let length =
                head.lines().find_map(|line| line.strip_prefix("content-length:")?.trim().parse().ok());
            length.is_none_or(|length| body.len() >= length)
        }
    }
}

pub fn evaluate(destination: &Destination, answer: &[u8], seen: &mut ClientResult) -> ConnectOutcome {
    if destination.app_protocol == AppProtocol::DnsOverTcp {
        return evaluate_dns(destination, answer.get(2..).unwrap_or_default(), seen);
    }
    let status = answer.strip_prefix(b"HTTP/1.").and_then(|rest| rest.get(2..5));
    let broken = status.filter(|status| status.starts_with(b"5"));
    seen.remark = broken.map(|status| format!("answered HTTP {} to GET /", String::from_utf8_lossy(status)));
    ConnectOutcome::Answered
}

pub fn evaluate_dns(destination: &Destination, answer: &[u8], seen: &mut ClientResult) -> ConnectOutcome {
    let [_, _, 0x80..=0xff, flags, ..] = answer else {
        return ConnectOutcome::ServerFailure("with something other than DNS".into());
    };
    let Some(name) = &destination.question else { return ConnectOutcome::Answered };
    match flags & 15 {
        0 => ConnectOutcome::Answered,
        // The cluster's domain may have been guessed wrong.
        3 => {
            seen.remark = Some(format!("answered NXDOMAIN for {name}"));
            ConnectOutcome::Answered
        }
        2 => ConnectOutcome::ServerFailure(format!("SERVFAIL for {name}")),
        5 => ConnectOutcome::ServerFailure(format!("REFUSED for {name}")),
        code => ConnectOutcome::ServerFailure(format!("with DNS error {code} for {name}")),
    }
}

/// The bytes after their 16-bit length.
fn length_prefixed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

fn numbers(numbers: &[u16]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_be_bytes()).collect()
}

fn random<const N: usize>() -> [u8; N] {
    let seed = RandomState::new();
    std::array::from_fn(|place| seed.hash_one(place) as u8)
}
