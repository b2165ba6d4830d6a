//! Follows a server's chain to the authorities that its caller trusts, at the time of the client's clock.

use std::collections::BTreeMap;

use jiff::Timestamp;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, Error, RootCertStore};

use podpath_analysis::diagnose::check::{Chain, SeenCertificate, Trust};
use podpath_recording::Certificate;

/// The key of the cluster's own authorities among the bundles.
pub const CLUSTER_BUNDLE: &str = "the cluster's CA bundle";

/// Where Debian and Alpine, SUSE, and Red Hat keep their authorities.
const SYSTEM_BUNDLES: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/ssl/ca-bundle.pem", "/etc/pki/tls/certs/ca-bundle.crt"];

type Bundle = Vec<(CertificateDer<'static>, Option<Certificate>)>;

#[derive(Default)]
pub struct Authorities {
    bundles: BTreeMap<String, Bundle>,
    system: Bundle,
}

impl Authorities {
    /// Each bundle is PEM.
    pub fn new(bundles: &BTreeMap<String, String>) -> Self {
        let parsed = bundles.iter().map(|(source, pem)| (source.clone(), from_pem(pem)));
        Self { bundles: parsed.collect(), system: Vec::new() }
    }

    pub fn needs_system(trust: &Trust) -> bool {
        matches!(trust, Trust::System(_) | Trust::Usual)
    }

    /// `read` gives a file as the client sees it.
    pub fn add_system_of(&mut self, read: impl Fn(&str) -> Option<String>) {
        self.system = SYSTEM_BUNDLES.into_iter().find_map(read).map(|pem| from_pem(&pem)).unwrap_or_default();
    }

    pub fn add_own_system(&mut self) {
        self.system = bundle(rustls_native_certs::load_native_certs().certs);
    }

    pub(super) fn examine(&self, chain: &[CertificateDer<'_>], trust: &Trust) -> Option<SeenCertificate> {
        let (leaf, seen_at) = (Certificate::from_der(chain.first()?)?, Timestamp::now());
        let named = |source: &str| self.bundles.get(source).into_iter().flatten();
        let trusted: Vec<_> = match trust {
            Trust::Unknown | Trust::Anything(_) => {
                return Some(SeenCertificate { leaf, seen_at, chain: Chain::NotVerified });
            }
            Trust::Bundle(source) => named(source).collect(),
            Trust::System(_) => self.system.iter().collect(),
            Trust::Usual => self.system.iter().chain(named(CLUSTER_BUNDLE)).collect(),
        };
        Some(SeenCertificate { chain: follow(chain, &leaf, &trusted, seen_at), leaf, seen_at })
    }
}

fn from_pem(pem: &str) -> Bundle {
    bundle(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten())
}

fn bundle(certificates: impl IntoIterator<Item = CertificateDer<'static>>) -> Bundle {
    let with_contents = |der: CertificateDer<'static>| {
        let read = Certificate::from_der(&der);
        (der, read)
    };
    certificates.into_iter().map(with_contents).collect()
}

/// The callers are Go programs. Unlike webpki, Go takes a leaf that is itself in the bundle, and checks an
/// authority's dates.
fn follow(
    chain: &[CertificateDer<'_>],
    leaf: &Certificate,
    trusted: &[&(CertificateDer<'static>, Option<Certificate>)],
    now: Timestamp,
) -> Chain {
    if trusted.iter().any(|(der, _)| chain.first() == Some(der)) {
        return Chain::Trusted;
    }
    let (current, outdated): (Vec<_>, Vec<_>) =
        trusted.iter().partition(|(_, read)| read.as_ref().is_none_or(|it| it.is_valid_at(now)));
    let issuers = || chain.iter().skip(1).filter_map(|der| Certificate::from_der(der));
    let out_of_date = |certificate: Option<Certificate>| certificate.map(|it| Chain::OutOfDate(it.into()));
    match verify(chain, current.into_iter().map(|(der, _): &&(_, _)| der)) {
        Ok(()) => Chain::Trusted,
        Err(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            let signer = outdated.into_iter().find(|(der, _)| verify(chain, [der]).is_ok());
            out_of_date(signer.and_then(|(_, read)| read.clone())).unwrap_or(Chain::UnknownAuthority)
        }
        Err(CertificateError::ExpiredContext { .. } | CertificateError::NotValidYetContext { .. }) => {
            out_of_date(issuers().find(|it| !it.is_valid_at(now))).unwrap_or(Chain::NotVerified)
        }
        Err(CertificateError::InvalidPurpose | CertificateError::InvalidPurposeContext { .. }) => {
            Chain::WrongUsage
        }
        // webpki refuses more than Go does, such as a leaf that is marked as an authority. Names still tell some.
        Err(_) => {
            let wanted: Vec<String> = issuers().map(|it| it.issuer).chain([leaf.issuer.clone()]).collect();
            let may_be_trusted =
                trusted.iter().any(|(_, read)| read.as_ref().is_none_or(|it| wanted.contains(&it.subject)));
            if may_be_trusted && leaf.issuer != leaf.subject {
                Chain::NotVerified
            } else {
                Chain::UnknownAuthority
            }
        }
    }
}

fn verify<'a>(
    chain: &[CertificateDer<'_>],
    authorities: impl IntoIterator<Item = &'a CertificateDer<'static>>,
) -> Result<(), CertificateError> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(authorities.into_iter().cloned());
    let (leaf, issuers) = chain.split_first().ok_or(CertificateError::BadEncoding)?;
    let algorithms = super::tls::provider().signature_verification_algorithms.all;
    let verified = ParsedCertificate::try_from(leaf).and_then(|leaf| {
        verify_server_cert_signed_by_trust_anchor(&leaf, &roots, issuers, UnixTime::now(), algorithms)
    });
    verified.map_err(|error| match error {
        Error::InvalidCertificate(error) => error,
        _ => CertificateError::BadEncoding,
    })
}
