//! What a server's or a kubelet's certificate says. It holds no key, and is never part of a recording.

use std::net::IpAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use x509_cert::der::{Decode, DecodePem};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::time::Time;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Certificate {
    /// This and the issuer are as in `CN=agent-1,O=system:nodes`.
    pub subject: String,
    pub issuer: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub common_name: Option<String>,
    pub names: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

impl Certificate {
    pub fn from_der(bytes: &[u8]) -> Option<Self> {
        Some(Self::of(&x509_cert::Certificate::from_der(bytes).ok()?))
    }

    /// The first one; those after it are its issuers'.
    pub fn from_pem(text: &str) -> Option<Self> {
        let first = text.get(text.find("-----BEGIN CERTIFICATE-----")?..)?;
        let first = first.split_inclusive("-----END CERTIFICATE-----").next()?;
        Some(Self::of(&x509_cert::Certificate::from_pem(first).ok()?))
    }

    fn of(certificate: &x509_cert::Certificate) -> Self {
        let contents = certificate.tbs_certificate();
        let time = |time: Time| Timestamp::try_from(time.to_system_time()).unwrap_or(Timestamp::MAX);
        let (mut names, mut addresses) = (Vec::new(), Vec::new());
        let alternatives = contents.get_extension::<SubjectAltName>().ok().flatten();
        for alternative in alternatives.into_iter().flat_map(|(_, all)| all.0) {
            match alternative {
                GeneralName::DnsName(name) => names.push(name.to_string()),
                GeneralName::IpAddress(octets) => {
                    let v4 = <[u8; 4]>::try_from(octets.as_bytes()).map(IpAddr::from);
                    addresses
                        .extend(v4.or_else(|_| <[u8; 16]>::try_from(octets.as_bytes()).map(IpAddr::from)));
                }
                _ => {}
            }
        }
        Self {
            subject: contents.subject().to_string(),
            issuer: contents.issuer().to_string(),
            common_name: contents
                .subject()
                .common_name()
                .ok()
                .flatten()
                .map(|name| name.value().into_owned()),
            names,
            addresses,
            not_before: time(contents.validity().not_before),
            not_after: time(contents.validity().not_after),
        }
    }

    pub fn is_valid_at(&self, time: Timestamp) -> bool {
        (self.not_before..=self.not_after).contains(&time)
    }

    /// Whether it has this address or name. As in Go, the common name does not count, and `*` stands for one label.
    pub fn is_for(&self, host: &str) -> bool {
        if let Ok(address) = host.parse::<IpAddr>() {
            return self.addresses.iter().any(|own| own.to_canonical() == address);
        }
        let host = host.trim_end_matches('.');
        let wildcard = host.split_once('.').map(|(_, domain)| format!("*.{domain}"));
        self.names
            .iter()
            .any(|own| [host].into_iter().chain(wildcard.as_deref()).any(|it| own.eq_ignore_ascii_case(it)))
    }

    /// Its names, and then its addresses.
    pub fn hosts(&self) -> Vec<String> {
        self.names.iter().cloned().chain(self.addresses.iter().map(IpAddr::to_string)).collect()
    }
}
