use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use super::*;

fn destination(address: SocketAddr, app_protocol: AppProtocol) -> Destination {
    Destination { name: String::new(), address, app_protocol, node: None, question: Some("web.test".into()) }
}

/// The server's end stays open until the client is done, unless `serve` shuts it down.
fn against(app_protocol: AppProtocol, serve: impl FnOnce(&mut TcpStream) + Send) -> ClientResult {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    thread::scope(|scope| {
        let server = scope.spawn(|| {
            let (mut stream, _) = listener.accept().unwrap();
            assert_ne!(stream.read(&mut [0; 4096]).unwrap(), 0);
            serve(&mut stream);
            stream
        });
        let seen = one(&destination(listener.local_addr().unwrap(), app_protocol), None);
        assert_eq!(server.join().unwrap().local_addr().unwrap().ip(), seen.source.unwrap().ip());
        seen
    })
}

#[test]
fn an_http_error_is_an_answer_with_a_remark() {
    let seen = against(AppProtocol::Http, |stream| stream.write_all(b"HTTP/1.1 503 No\r\n\r\n").unwrap());
    assert_eq!(
        (seen.ending, seen.remark.unwrap().as_str()),
        (ConnectOutcome::Answered, "answered HTTP 503 to GET /")
    );
}

#[test]
fn a_server_that_only_accepts_does_not_pass() {
    assert_eq!(against(AppProtocol::Tls, |_| ()).ending, ConnectOutcome::Silent);
}

#[test]
fn hanging_up_fails_only_where_the_protocol_is_known() {
    let hang_up = |stream: &mut TcpStream| stream.shutdown(std::net::Shutdown::Write).unwrap();
    assert!(against(AppProtocol::Tls, hang_up).ending.is_failure());
    assert_eq!(against(AppProtocol::Tcp, hang_up).ending, ConnectOutcome::Answered);
}

#[test]
fn a_dns_server_that_cannot_resolve_fails() {
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    let destination = destination(server.local_addr().unwrap(), AppProtocol::Dns);
    thread::spawn(move || {
        let mut query = [0; 512];
        let (_, client) = server.recv_from(&mut query).unwrap();
        server.send_to(&[query[0], query[1], 0x81, 0x82], client).unwrap();
    });
    assert_eq!(one(&destination, None).ending, ConnectOutcome::ServerFailure("SERVFAIL for web.test".into()));
}

#[test]
fn every_request_fills_the_segment_and_little_more() {
    for app_protocol in [AppProtocol::Tls, AppProtocol::Http, AppProtocol::DnsOverTcp] {
        for size in [1400, 8900] {
            let request = messages::request(&destination(([10, 0, 0, 1], 1).into(), app_protocol), size);
            assert!((size..size + 40).contains(&request.len()), "{app_protocol:?}: {}", request.len());
            assert!(app_protocol == AppProtocol::Http || messages::is_complete(app_protocol, &request));
        }
    }
}

#[test]
fn an_answer_that_promises_more_is_not_whole() {
    assert!(!messages::is_complete(AppProtocol::Http, b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nabc"));
    assert!(messages::is_complete(AppProtocol::Http, b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc"));
    assert!(!messages::is_complete(AppProtocol::Tls, &[22, 3, 3, 0, 1, 0, 22, 3, 3, 9, 9, 0]));
    assert!(messages::is_complete(AppProtocol::Tcp, b"SSH-2.0-x\r\n"));
}
