//! What runs in the pods in place of metrics-server, an admission webhook and CoreDNS: just enough of each
//! for the API server or a resolver to accept it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;

use anyhow::Result;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

const KNOWN_NAME: &[u8] = b"\x0akubernetes\x07default\x03svc\x07cluster\x05local\x00";

fn serve(port: u16, answer: impl Fn(TcpStream) -> Result<()> + Sync) -> Result<ExitCode> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))?;
    thread::scope(|scope| {
        for stream in listener.incoming().flatten() {
            scope.spawn(|| answer(stream));
        }
    });
    Ok(ExitCode::SUCCESS)
}

pub fn https(port: u16) -> Result<ExitCode> {
    // Repeated, to get a chain that fills a packet as real ones do.
    let chain = vec![CertificateDer::from_pem_file("/server.crt")?; 4];
    let key = PrivateKeyDer::from_pem_file("/server.key")?;
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, which this has no use for")]
    let ring = Arc::new(rustls::crypto::ring::default_provider());
    let config = ServerConfig::builder_with_provider(ring).with_safe_default_protocol_versions()?;
    let config = Arc::new(config.with_no_client_auth().with_single_cert(chain, key)?);
    serve(port, |stream| {
        let mut tls = BufReader::new(StreamOwned::new(ServerConnection::new(config.clone())?, stream));
        let head: Vec<_> =
            (&mut tls).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("Content-Length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        tls.read_exact(&mut body)?;
        let (status, body) = respond(head.first().map_or("", String::as_str), &body);
        let body = body.to_string();
        let head =
            format!("Content-Type: application/json\r\nContent-Length: {}\r\nConnection: close", body.len());
        Ok(tls.get_mut().write_all(format!("HTTP/1.1 {status}\r\n{head}\r\n\r\n{body}").as_bytes())?)
    })
}

fn respond(request: &str, body: &[u8]) -> (&'static str, Value) {
    if let Ok(review) = serde_json::from_slice::<Value>(body) {
        let response = json!({"uid": review["request"]["uid"], "allowed": true});
        return (
            "200 OK",
            json!({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response}),
        );
    }
    if !request.starts_with("GET /apis/metrics.k8s.io/v1beta1") {
        return ("404 Not Found", json!({}));
    }
    let nodes = json!({"name": "nodes", "kind": "NodeMetrics", "namespaced": false, "verbs": ["get"]});
    let group = "metrics.k8s.io/v1beta1";
    (
        "200 OK",
        json!({"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": group, "resources": [nodes]}),
    )
}

pub fn dns() -> Result<ExitCode> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 53))?;
    thread::spawn(move || {
        let mut query = [0; 9000];
        while let Ok((length, client)) = socket.recv_from(&mut query) {
            resolve(&query[..length]).map(|answer| socket.send_to(&answer, client));
        }
    });
    serve(53, |mut stream| {
        loop {
            let mut length = [0; 2];
            stream.read_exact(&mut length)?;
            let mut query = vec![0; u16::from_be_bytes(length).into()];
            stream.read_exact(&mut query)?;
            let answer = resolve(&query).unwrap_or_default();
            stream.write_all(&[&u16::try_from(answer.len())?.to_be_bytes(), &answer[..]].concat())?;
        }
    })
}

fn resolve(query: &[u8]) -> Option<Vec<u8>> {
    let name_length = query.get(12..)?.iter().position(|&byte| byte == 0)? + 1;
    let question = query.get(12..12 + name_length + 4)?;
    let known = question.starts_with(KNOWN_NAME);
    let header = [0x85, if known { 0x80 } else { 0x83 }, 0, 1, 0, known.into(), 0, 0, 0, 0];
    let record: &[u8] = if known { &[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 5, 0, 4, 10, 43, 0, 1] } else { &[] };
    Some([&query[..2], &header, question, record].concat())
}
