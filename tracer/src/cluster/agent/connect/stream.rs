//! One TCP connection: the handshake, a request that fills a segment, and the start of the answer.

use std::io::Read;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use socket2::{Socket, Type};

use super::socket::{self, Step, is_timeout, not_tried, refused};
use super::{PATIENCE, speech};
use crate::diagnose::check::{Aim, Ending, Seen, Speech};

/// No wire carries a larger segment, so the peer is on this very machine.
const LARGEST_SEGMENT: usize = 9200;
/// A small segment follows the full one, and shows that the path is there when the full one vanishes.
const TAIL: usize = 64;
const GLANCE: Duration = Duration::from_millis(20);
const TCP_CLOSE: u8 = 7;

pub fn converse(aim: &Aim, seen: &mut Seen) -> Step<Ending> {
    let socket = socket::open(aim.address, Type::STREAM, None, seen)?;
    handshake(&socket)?;
    let segment = socket::tcp_info(&socket)?.tcpi_snd_mss as usize;
    let is_local = segment > LARGEST_SEGMENT;
    socket.set_tcp_nodelay(true).and(socket.set_read_timeout(Some(GLANCE))).map_err(not_tried)?;
    socket.set_write_timeout(Some(PATIENCE)).map_err(not_tried)?;
    let request = speech::request(aim, if is_local { 0 } else { segment + TAIL });
    // One segment a call, for a virtual link passes an offloaded bundle whole, whatever its MTU.
    for piece in request.chunks(segment.max(1)) {
        // A server that has closed already is found out by the read.
        let _ = socket.send_with_flags(piece, libc::MSG_NOSIGNAL);
    }

    let (deadline, mut answer) = (Instant::now() + PATIENCE, Vec::new());
    let (mut closed, mut taken, mut whole) = (false, false, false);
    while !(closed || taken && whole) && Instant::now() < deadline {
        let mut piece = [0; 4096];
        match (&socket).read(&mut piece) {
            Ok(0) => closed = true,
            Ok(length) if !whole => answer.extend(piece.iter().take(length)),
            Err(error) if !is_timeout(&error) => closed = true,
            _ => {}
        }
        let info = socket::tcp_info(&socket)?;
        // A reset empties the queue too.
        taken |= info.tcpi_unacked == 0 && info.tcpi_state != TCP_CLOSE;
        seen.full_reply |= is_local || info.tcpi_rcv_mss >= info.tcpi_snd_mss.min(info.tcpi_advmss);
        whole = answer.len() >= 2 * segment.min(LARGEST_SEGMENT) || speech::is_whole(aim.speech, &answer);
    }
    // An answer in the request's own protocol was called forth by its first segment, which is the full one.
    seen.full_request = taken || speech::is_in_kind(aim.speech, &answer);
    let guessed = aim.speech == Speech::Tcp;
    Ok(match (answer.is_empty(), closed) {
        (true, true) if guessed => {
            seen.remark =
                Some("closed the connection without an answer; its protocol is not known".to_owned());
            Ending::Answered
        }
        (true, true) => Ending::ServerFailure("by closing the connection".to_owned()),
        (_, false) if !seen.full_request => Ending::Stalled,
        (true, false) => {
            seen.remark =
                guessed.then(|| "was sent HTTP, for its protocol is not known, and may ignore that".into());
            Ending::Silent
        }
        (false, false) if !whole && !seen.full_reply => Ending::Stalled,
        (false, _) => speech::appraise(aim, &answer, seen),
    })
}

fn handshake(socket: &Socket) -> Step<()> {
    let mut watched = [PollFd::new(socket.as_fd(), PollFlags::POLLOUT)];
    let patience = PollTimeout::try_from(PATIENCE).unwrap_or(PollTimeout::MAX);
    if poll(&mut watched, patience).map_err(|error| not_tried(error.into()))? == 0 {
        return Err(Ending::TimedOut);
    }
    match socket.take_error().map_err(not_tried)? {
        // The handshake was completed, and the server has hung up since.
        Some(error) if matches!(error.raw_os_error(), Some(libc::ECONNRESET | libc::EPIPE)) => Ok(()),
        Some(error) => Err(refused(error)),
        None => Ok(()),
    }
}
