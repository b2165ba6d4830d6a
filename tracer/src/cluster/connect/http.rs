//! One `GET`. It also goes to a port of unknown protocol, because most servers answer it or close the connection.

use super::socket::OrOutcome;
use super::stream::Stream;
use podpath_analysis::diagnose::check::{AppProtocol, ClientResult, ConnectOutcome, Destination};

const MAX_HEADERS: usize = 128;
const MAX_HEAD: usize = 64 << 10;

/// At least `size` bytes.
pub fn request(destination: &Destination, size: usize) -> Vec<u8> {
    let path = destination.http.as_ref().map_or("/", |http| &http.path);
    let host = destination.host.clone().unwrap_or_else(|| destination.address.to_string());
    let mut request = format!(
        "GET {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: podpath\r\nAccept: */*\r\nConnection: close\r\n"
    );
    // Servers limit the length of one line.
    while request.len() < size {
        request += &format!("X-Padding: {}\r\n", "0".repeat((size - request.len()).min(900)));
    }
    (request + "\r\n").into()
}

/// The start of an answer.
#[derive(Default)]
pub struct Answer {
    bytes: Vec<u8>,
    pub status: Option<u16>,
    pub is_other_protocol: bool,
}

impl Answer {
    /// Says whether it is whole, or has its status and `enough` bytes.
    pub fn take(&mut self, more: &[u8], enough: usize) -> bool {
        self.bytes.extend(more);
        self.skip_informational();
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut response = httparse::Response::new(&mut headers);
        let parsed = response.parse(&self.bytes);
        self.status = response.code;
        match parsed {
            Ok(httparse::Status::Complete(head)) => {
                let length =
                    response.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
                let length = length.and_then(|header| str::from_utf8(header.value).ok()?.trim().parse().ok());
                self.bytes.len() >= enough || self.bytes.len() - head >= length.unwrap_or(0)
            }
            Ok(httparse::Status::Partial) => self.bytes.len() > MAX_HEAD,
            Err(_) => {
                self.is_other_protocol = self.status.is_none();
                true
            }
        }
    }

    /// An answer such as `103 Early Hints` comes before the real one.
    fn skip_informational(&mut self) {
        while self.bytes.get(7..10).is_some_and(|status| status.ends_with(b" 1"))
            && let Ok(httparse::Status::Complete(head)) =
                httparse::Response::new(&mut [httparse::EMPTY_HEADER; MAX_HEADERS]).parse(&self.bytes)
        {
            self.bytes.drain(..head);
        }
    }

    /// `waited` is what [`Stream::receive`] returned.
    pub fn outcome(
        &self,
        waited: Option<f64>,
        stream: &Stream,
        destination: &Destination,
        seen: &mut ClientResult,
    ) -> ConnectOutcome {
        if self.is_other_protocol {
            seen.steps.answer_ms = waited.filter(|_| destination.http.is_none());
            let failure = ConnectOutcome::ServerFailure("with something other than HTTP".to_owned());
            return if destination.http.is_some() { failure } else { ConnectOutcome::Answered };
        }
        seen.status = self.status;
        // A body may come slowly, but a path that has passed no full-size packet may have swallowed it.
        if self.status.is_none() || waited.is_none() && !stream.is_closed() && !stream.full_reply {
            return stream.failure();
        }
        seen.steps.http_ms = Some(waited.unwrap_or_else(|| stream.waited_ms()));
        ConnectOutcome::Answered
    }
}

pub fn exchange(
    stream: &mut Stream,
    destination: &Destination,
    seen: &mut ClientResult,
) -> OrOutcome<ConnectOutcome> {
    stream.send(&request(destination, stream.full_size()));
    let (mut answer, enough) = (Answer::default(), stream.enough());
    let waited = stream.receive(|more| answer.take(more, enough))?;
    // An answer in the request's own protocol proves that its first segment arrived, which is the full-size one.
    stream.full_request |= answer.status.is_some();
    if answer.is_other_protocol {
        stream.await_acknowledgement()?;
    }
    let ending = answer.outcome(waited, stream, destination, seen);
    if destination.app_protocol == AppProtocol::Tcp && answer.bytes.is_empty() {
        if stream.is_closed() {
            seen.remark =
                Some("closed the connection without an answer; its protocol is not known".to_owned());
            return Ok(ConnectOutcome::Answered);
        }
        let is_silent = ending == ConnectOutcome::Silent;
        seen.remark =
            is_silent.then(|| "was sent HTTP, because its protocol is not known, and may ignore that".into());
    }
    Ok(ending)
}
