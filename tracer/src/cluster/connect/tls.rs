//! A TLS handshake without a client certificate, and for HTTPS one request. The handshake takes any certificate, so
//! that `certificate` can say all that is wrong with it. Nothing secret is sent.

use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Instant;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{
    AlertDescription, ClientConfig, ClientConnection, DigitallySignedStruct, Error, SignatureScheme,
};

use super::socket::OrOutcome;
use super::stream::Stream;
use super::{Authorities, http, milliseconds};
use podpath_analysis::diagnose::check::{AppProtocol, ClientResult, ConnectOutcome, Destination};

/// A ClientHello has at least this much without padding.
const MIN_HELLO: usize = 150;
const MAX_PROTOCOL_NAME: usize = 255;

pub fn provider() -> CryptoProvider {
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, which guards no secret here")]
    rustls::crypto::ring::default_provider()
}

pub fn exchange(
    stream: &mut Stream,
    destination: &Destination,
    authorities: &Authorities,
    seen: &mut ClientResult,
) -> OrOutcome<ConnectOutcome> {
    let began = Instant::now();
    let connection = client(destination, stream.full_size());
    let mut session = Session {
        connection: connection.map_err(|it| ConnectOutcome::NotTried(it.to_string()))?,
        error: None,
    };
    let is_complete = session.handshake(stream)?;
    let took = milliseconds(began.elapsed());
    let chain = session.connection.peer_certificates().unwrap_or_default();
    seen.certificate = authorities.examine(chain, &destination.tls.trust).map(Box::new);
    // Without a client certificate, TLS 1.2 ends right after the server's.
    if !is_complete && chain.is_empty() {
        return unfinished(session.error, stream, destination, seen);
    }
    (seen.steps.tls_ms, stream.full_request) = (Some(took), true);
    let ending = match is_complete && destination.app_protocol == AppProtocol::Https {
        true => session.get(stream, destination, seen)?,
        false => ConnectOutcome::Answered,
    };
    session.connection.send_close_notify();
    session.flush(stream);
    Ok(ending)
}

/// rustls has no padding extension, so names of protocols that no server knows fill the ClientHello.
pub fn client(destination: &Destination, size: usize) -> Result<ClientConnection, Error> {
    let builder =
        ClientConfig::builder_with_provider(Arc::new(provider())).with_safe_default_protocol_versions()?;
    let mut config =
        builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyCertificate)).with_no_client_auth();
    config.alpn_protocols.push(b"http/1.1".to_vec());
    config.alpn_protocols.extend((destination.app_protocol == AppProtocol::Tls).then(|| b"h2".to_vec()));
    let padding = vec![b'0'; size.saturating_sub(MIN_HELLO)];
    config.alpn_protocols.extend(padding.chunks(MAX_PROTOCOL_NAME).map(<[u8]>::to_vec));
    let host = destination
        .host
        .as_deref()
        .and_then(|host| ServerName::try_from(host.split(':').next()?.to_owned()).ok());
    ClientConnection::new(Arc::new(config), host.unwrap_or_else(|| destination.address.ip().into()))
}

/// The handshake ended before the server's certificate. Where podpath only guessed that the port speaks TLS, or what
/// the real client offers, an answer of any kind passes.
fn unfinished(
    error: Option<Error>,
    stream: &mut Stream,
    destination: &Destination,
    seen: &mut ClientResult,
) -> OrOutcome<ConnectOutcome> {
    let words = match &error {
        None => return Ok(stream.failure()),
        Some(Error::AlertReceived(alert)) => format!("with the TLS alert {alert:?}"),
        Some(Error::InvalidMessage(_)) => "with something other than TLS".to_owned(),
        Some(other) => format!("with TLS that podpath can't follow ({other})"),
    };
    stream.await_acknowledgement()?;
    // A server says this when it has no certificate, as a kubelet does while its request awaits approval.
    let is_broken = error == Some(Error::AlertReceived(AlertDescription::InternalError));
    if is_broken || destination.http.is_some() || !destination.tls.hosts.is_empty() {
        return Ok(ConnectOutcome::ServerFailure(words));
    }
    seen.remark = Some(format!("answered {words}"));
    Ok(ConnectOutcome::Answered)
}

struct Session {
    connection: ClientConnection,
    error: Option<Error>,
}

impl Session {
    /// Says whether it is complete. The client's last message goes with whatever it sends next.
    fn handshake(&mut self, stream: &mut Stream) -> OrOutcome<bool> {
        while self.connection.is_handshaking() && self.error.is_none() {
            self.flush(stream);
            let is_our_turn = |more: &[u8]| {
                self.feed(more);
                self.error.is_some() || !self.connection.is_handshaking() || self.connection.wants_write()
            };
            if stream.receive(is_our_turn)?.is_none() {
                return Ok(false);
            }
        }
        Ok(self.error.is_none())
    }

    fn get(
        &mut self,
        stream: &mut Stream,
        destination: &Destination,
        seen: &mut ClientResult,
    ) -> OrOutcome<ConnectOutcome> {
        // Writing to its buffer cannot fail.
        let _ = self.connection.writer().write_all(&http::request(destination, 0));
        self.flush(stream);
        let (mut answer, enough) = (http::Answer::default(), stream.enough());
        let waited = stream.receive(|more| {
            let plain = self.feed(more);
            !plain.is_empty() && answer.take(&plain, enough) || self.error.is_some()
        })?;
        let wants_certificate = matches!(self.error, Some(Error::AlertReceived(_)));
        if answer.status.is_none() && (wants_certificate || destination.http.is_none()) {
            return Ok(ConnectOutcome::Answered);
        }
        Ok(match answer.outcome(waited, stream, destination, seen) {
            // A session ticket is no start of an answer.
            ConnectOutcome::Stalled if answer.status.is_none() => ConnectOutcome::Silent,
            other => other,
        })
    }

    /// Returns the plain text that these bytes complete.
    fn feed(&mut self, mut bytes: &[u8]) -> Vec<u8> {
        let mut plain = Vec::new();
        while self.error.is_none() && self.connection.read_tls(&mut bytes).is_ok_and(|length| length > 0) {
            self.error = self.connection.process_new_packets().err();
            // It ends on "would block", and keeps what it has read.
            let _ = self.connection.reader().read_to_end(&mut plain);
        }
        plain
    }

    fn flush(&mut self, stream: &mut Stream) {
        let mut bytes = Vec::new();
        while self.connection.write_tls(&mut bytes).is_ok_and(|length| length > 0) {}
        stream.send(&bytes);
    }
}

#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let mut schemes = provider().signature_verification_algorithms.supported_schemes();
        schemes.push(SignatureScheme::ECDSA_NISTP521_SHA512);
        schemes
    }
}
