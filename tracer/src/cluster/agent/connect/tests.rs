use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use super::*;

fn aim(address: SocketAddr, speech: Speech) -> Aim {
    Aim { name: String::new(), address, speech, node: None, question: Some("web.test".into()) }
}

/// The server's end stays open until the client is done, unless `serve` shuts it down.
fn against(speech: Speech, serve: impl FnOnce(&mut TcpStream) + Send) -> Seen {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    thread::scope(|scope| {
        let server = scope.spawn(|| {
            let (mut stream, _) = listener.accept().unwrap();
            assert_ne!(stream.read(&mut [0; 4096]).unwrap(), 0);
            serve(&mut stream);
            stream
        });
        let seen = one(&aim(listener.local_addr().unwrap(), speech), None);
        assert_eq!(server.join().unwrap().local_addr().unwrap().ip(), seen.source.unwrap().ip());
        seen
    })
}

#[test]
fn an_http_error_is_an_answer_with_a_remark() {
    let seen = against(Speech::Http, |stream| stream.write_all(b"HTTP/1.1 503 No\r\n\r\n").unwrap());
    assert_eq!(
        (seen.ending, seen.remark.unwrap().as_str()),
        (Ending::Answered, "answered HTTP 503 to GET /")
    );
}

#[test]
fn a_server_that_only_accepts_does_not_pass() {
    assert_eq!(against(Speech::Tls, |_| ()).ending, Ending::Silent);
}

#[test]
fn hanging_up_fails_only_where_the_protocol_is_known() {
    let hang_up = |stream: &mut TcpStream| stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert!(against(Speech::Tls, hang_up).ending.is_failure());
    assert_eq!(against(Speech::Tcp, hang_up).ending, Ending::Answered);
}

#[test]
fn a_dns_server_that_cannot_resolve_fails() {
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    let aim = aim(server.local_addr().unwrap(), Speech::Dns);
    thread::spawn(move || {
        let mut query = [0; 512];
        let (_, client) = server.recv_from(&mut query).unwrap();
        server.send_to(&[query[0], query[1], 0x81, 0x82], client).unwrap();
    });
    assert_eq!(one(&aim, None).ending, Ending::ServerFailure("SERVFAIL for web.test".into()));
}

#[test]
fn every_request_fills_the_segment_and_little_more() {
    for speech in [Speech::Tls, Speech::Http, Speech::DnsOverTcp] {
        for size in [1400, 8900] {
            let request = speech::request(&aim(([10, 0, 0, 1], 1).into(), speech), size);
            assert!((size..size + 40).contains(&request.len()), "{speech:?}: {}", request.len());
            assert!(speech == Speech::Http || speech::is_whole(speech, &request));
        }
    }
}

#[test]
fn an_answer_that_promises_more_is_not_whole() {
    assert!(!speech::is_whole(Speech::Http, b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nabc"));
    assert!(speech::is_whole(Speech::Http, b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc"));
    assert!(!speech::is_whole(Speech::Tls, &[22, 3, 3, 0, 1, 0, 22, 3, 3, 9, 9, 0]));
    assert!(speech::is_whole(Speech::Tcp, b"SSH-2.0-x\r\n"));
}
