//! What runs in the pods in place of metrics-server and an admission webhook, with just enough of each for the API
//! server to accept it; and a web server that is broken.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;

use anyhow::Result;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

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

pub fn http(port: u16, status: u16) -> Result<ExitCode> {
    serve(port, |mut stream| {
        BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty);
        Ok(write!(stream, "HTTP/1.1 {status} Lab\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")?)
    })
}
