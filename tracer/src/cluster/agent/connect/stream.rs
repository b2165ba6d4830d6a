//! One TCP connection: the handshake, a request that fills a segment, and the start of the answer.

use std::io::Read;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Socket, Type};

use super::socket::{self, OrOutcome, is_timeout, not_tried, refused};
use super::{ANSWER_TIMEOUT, messages};
use podpath_analysis::diagnose::check::{AppProtocol, ClientResult, ConnectOutcome, Destination};

/// No wire carries a larger segment, so the peer is on this very machine.
const MAX_SEGMENT: usize = 9200;
/// A small segment follows the full one, and shows that the path is there when the full one vanishes.
const TAIL: usize = 64;
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const TCP_CLOSE: u8 = 7;

pub fn exchange(destination: &Destination, seen: &mut ClientResult) -> OrOutcome<ConnectOutcome> {
    let socket = socket::open(destination.address, Type::STREAM, None, seen)?;
    handshake(&socket)?;
    let segment = socket::tcp_info(&socket)?.tcpi_snd_mss as usize;
    let is_local = segment > MAX_SEGMENT;
    socket.set_tcp_nodelay(true).and(socket.set_read_timeout(Some(POLL_INTERVAL))).map_err(not_tried)?;
    socket.set_write_timeout(Some(ANSWER_TIMEOUT)).map_err(not_tried)?;
    let request = messages::request(destination, if is_local { 0 } else { segment + TAIL });
    // One segment a call, because a virtual link passes an offloaded bundle whole, whatever its MTU.
    for chunk in request.chunks(segment.max(1)) {
        // A server that has closed already is noticed by the read.
        let _ = socket.send_with_flags(chunk, libc::MSG_NOSIGNAL);
    }

    let (deadline, mut answer) = (Instant::now() + ANSWER_TIMEOUT, Vec::new());
    let (mut closed, mut acknowledged, mut whole) = (false, false, false);
    while !(closed || acknowledged && whole) && Instant::now() < deadline {
        let mut chunk = [0; 4096];
        match (&socket).read(&mut chunk) {
            Ok(0) => closed = true,
            Ok(length) if !whole => answer.extend(chunk.iter().take(length)),
            Err(error) if !is_timeout(&error) => closed = true,
            _ => {}
        }
        let info = socket::tcp_info(&socket)?;
        // A reset empties the queue too.
        acknowledged |= info.tcpi_unacked == 0 && info.tcpi_state != TCP_CLOSE;
        seen.full_reply |= is_local || info.tcpi_rcv_mss >= info.tcpi_snd_mss.min(info.tcpi_advmss);
        whole = answer.len() >= 2 * segment.min(MAX_SEGMENT)
            || messages::is_complete(destination.app_protocol, &answer);
    }
    // An answer in the request's own protocol proves that its first segment arrived, which is the full-size one.
    seen.full_request = acknowledged || messages::is_same_protocol(destination.app_protocol, &answer);
    let guessed = destination.app_protocol == AppProtocol::Tcp;
    Ok(match (answer.is_empty(), closed) {
        (true, true) if guessed => {
            seen.remark =
                Some("closed the connection without an answer; its protocol is not known".to_owned());
            ConnectOutcome::Answered
        }
        (true, true) => ConnectOutcome::ServerFailure("by closing the connection".to_owned()),
        (_, false) if !seen.full_request => ConnectOutcome::Stalled,
        (true, false) => {
            seen.remark = guessed
                .then(|| "was sent HTTP, because its protocol is not known, and may ignore that".into());
            ConnectOutcome::Silent
        }
        (false, false) if !whole && !seen.full_reply => ConnectOutcome::Stalled,
        (false, _) => messages::evaluate(destination, &answer, seen),
    })
}

fn handshake(socket: &Socket) -> OrOutcome<()> {
    let mut watched = [PollFd::new(socket.as_fd(), PollFlags::POLLOUT)];
    let limit = PollTimeout::try_from(ANSWER_TIMEOUT).unwrap_or(PollTimeout::MAX);
    if poll(&mut watched, limit).map_err(|error| not_tried(error.into()))? == 0 {
        return Err(ConnectOutcome::TimedOut);
    }
    match socket.take_error().map_err(not_tried)? {
        // The handshake was completed, and the server has closed the connection since.
        Some(error) if matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE)) => Ok(()),
        Some(error) => Err(refused(error)),
        None => Ok(()),
    }
}
