use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use super::*;

const TIMEOUT: Duration = Duration::from_millis(1500);

fn destination(address: SocketAddr, app_protocol: AppProtocol) -> Destination {
    Destination {
        question: Some("web.test".into()),
        ..Destination::new(String::new(), address, app_protocol, None)
    }
}

fn connect(destination: Destination) -> ClientResult {
    let request = ConnectRequest {
        client: Client::here(),
        destination,
        delay: Duration::ZERO,
        connect_timeout: TIMEOUT,
        timeout: TIMEOUT,
    };
    one(&request, &Surroundings::default())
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
        let seen = connect(destination(listener.local_addr().unwrap(), app_protocol));
        assert_eq!(server.join().unwrap().local_addr().unwrap().ip(), seen.source.unwrap().ip());
        seen
    })
}

#[test]
fn the_status_is_that_of_the_final_answer() {
    let answer = b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 503 No\r\n\r\n";
    let seen = against(AppProtocol::Http, |stream| stream.write_all(answer).unwrap());
    assert_eq!((seen.ending, seen.status), (ConnectOutcome::Answered, Some(503)));
    assert!(seen.steps.connect_ms.is_some() && seen.steps.http_ms.is_some());
}

#[test]
fn a_tls_server_without_a_certificate_fails_and_a_choosy_one_does_not() {
    let alert =
        |code: u8| against(AppProtocol::Tls, |stream| stream.write_all(&[21, 3, 3, 0, 2, 2, code]).unwrap());
    assert_eq!(alert(80).ending, ConnectOutcome::ServerFailure("with the TLS alert InternalError".into()));
    assert_eq!(alert(120).ending, ConnectOutcome::Answered);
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
        server.send_to(&[query[0], query[1], 0x81, 0x82, 0, 0, 0, 0, 0, 0, 0, 0], client).unwrap();
    });
    assert_eq!(connect(destination).ending, ConnectOutcome::ServerFailure("SERVFAIL for web.test".into()));
}

#[test]
fn every_request_fills_the_segment_and_little_more() {
    let destination = destination(([10, 0, 0, 1], 1).into(), AppProtocol::Tls);
    for size in [1400, 8900] {
        let mut hello = Vec::new();
        tls::client(&destination, size).unwrap().write_tls(&mut hello).unwrap();
        let query = dns::query(None, simple_dns::TYPE::A, size).unwrap();
        for request in [hello, query, http::request(&destination, size)] {
            assert!((size..size + 200).contains(&request.len()), "{} for {size}", request.len());
        }
    }
}

#[test]
fn an_answer_that_promises_more_is_not_whole() {
    let is_whole = |bytes: &[u8]| http::Answer::default().take(bytes, 3000);
    assert!(!is_whole(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nabc"));
    assert!(is_whole(b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\nabc"));
    assert!(is_whole(b"SSH-2.0-x\r\n"));
}

#[test]
fn the_search_path_is_used_as_ndots_says_and_the_hosts_file_comes_first() {
    let read = |path: &str| {
        Some(match path {
            "/etc/hosts" => "# 10.0.0.1 db\r\n10.0.0.2\tother DB # pinned\r\n::1 db\r\n".to_owned(),
            _ => "search shop.svc.k8s.test svc.k8s.test\nnameserver 10.43.0.10\noptions ndots:2 new-option\n"
                .to_owned(),
        })
    };
    let resolution = resolver::Resolution::new(read, Some("db"), TIMEOUT);
    assert_eq!((resolution.addresses[0].to_string(), resolution.addresses.len()), ("10.0.0.2".into(), 1));
    assert_eq!(resolution.cluster_domain(), Some("k8s.test"));
    let search = |name| resolution.lookup(name, resolution.nameservers[0]).search.join(" ");
    assert_eq!(search("a.b"), "a.b.shop.svc.k8s.test a.b.svc.k8s.test a.b");
    assert_eq!(search("a.b.c"), "a.b.c a.b.c.shop.svc.k8s.test a.b.c.svc.k8s.test");
    assert_eq!(search("a."), "a");
}

/// OpenSSL makes the chains, and judges each too.
#[test]
fn a_chain_is_trusted_where_openssl_trusts_it() {
    use podpath_analysis::diagnose::check::{Chain, Trust};
    use rustls::pki_types::CertificateDer;
    use rustls::pki_types::pem::PemObject;

    let folder = tempfile::tempdir().unwrap();
    let sh = |line: &str| {
        std::process::Command::new("sh").args(["-ec", line]).current_dir(&folder).output().unwrap()
    };
    let made = sh(r#"
        issue() { # name, subject, issuer, days, extensions
            openssl req -new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=$2 -keyout $1.key -out request
            printf '%s\n' subjectAltName=DNS:web.test $5 > extensions
            if [ $3 = self ]; then by="-signkey $1.key"; else by="-CA $3 -CAkey $3.key"; fi
            openssl x509 -req -in request $by -days $4 -extfile extensions -out $1
        }
        ca=basicConstraints=CA:TRUE
        issue root root self 9 $ca; issue twin root self 9 $ca; issue old-root old self 0 $ca
        issue middle middle root 9 $ca; issue old-middle old-middle root 0 $ca
        issue leaf web root 9; issue deep web middle 9; issue orphan web old-root 9; issue stale web old-middle 9
        issue client web root 9 extendedKeyUsage=clientAuth; issue own web self 9 $ca; issue own-twin web self 9 $ca
        sleep 1.1"#);
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    for (chain, bundle, expected) in [
        ("leaf", "root", "Trusted"),
        ("leaf", "twin", "UnknownAuthority"),
        ("leaf", "twin root", "Trusted"),
        ("deep middle", "root", "Trusted"),
        ("deep", "root", "UnknownAuthority"),
        ("orphan", "old-root", "OutOfDate"),
        ("stale old-middle", "root", "OutOfDate"),
        ("client", "root", "WrongUsage"),
        ("own", "own", "Trusted"),
        ("own", "own-twin", "UnknownAuthority"),
        ("own", "root", "UnknownAuthority"),
    ] {
        let text = |files: &str| String::from_utf8(sh(&format!("cat {files}")).stdout).unwrap();
        let sent: Vec<_> = CertificateDer::pem_slice_iter(text(chain).as_bytes()).flatten().collect();
        let authorities = Authorities::new(&[("bundle".to_owned(), text(bundle))].into());
        let seen = authorities.examine(&sent, &Trust::Bundle("bundle".into())).unwrap();
        assert!(format!("{:?}", seen.chain).starts_with(expected), "{chain} by {bundle}: {:?}", seen.chain);
        assert!(seen.leaf.is_for("WEB.test.") && !seen.leaf.is_for("web"));
        let verify = format!(
            "cat {chain} > sent; cat {bundle} > bundle; openssl verify -purpose sslserver -CAfile bundle -untrusted sent sent"
        );
        assert_eq!(sh(&verify).status.success(), seen.chain == Chain::Trusted, "{chain} by {bundle}");
    }
}
