//! The kubelet's certificates, which Rancher's collector saves as `openssl x509 -text` prints them.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use podpath_recording::{Certificate, CertificateFile, Names};

use super::Identity;
use crate::output::{Output, Outputs};

/// Without the node's name, which only the objects have.
pub fn names(outputs: &Outputs, identity: &Identity) -> Option<Names> {
    let file = |(output, text): (&Output, &String)| match output {
        Output::Certificate(name) => {
            Some(CertificateFile { path: name.into(), certificate: certificate(text)? })
        }
        _ => None,
    };
    let certificates: Vec<_> = outputs.iter().filter_map(file).collect();
    (!certificates.is_empty()).then_some(Names {
        hostname: identity.hostname.clone()?,
        certificates,
        read_at: identity.collected_at?,
        ..Names::default()
    })
}

fn certificate(text: &str) -> Option<Certificate> {
    let field = |name: &str| text.lines().find_map(|line| line.trim().strip_prefix(name)).map(str::trim);
    // Versions of OpenSSL differ in the spaces around `=`.
    let (subject, issuer) = (field("Subject:")?.replace(" = ", "="), field("Issuer:")?.replace(" = ", "="));
    let alternatives = text.lines().skip_while(|line| !line.contains("Subject Alternative Name")).nth(1);
    let named = |kind: &'static str| {
        alternatives
            .into_iter()
            .flat_map(|line| line.split(','))
            .filter_map(move |it| it.trim().strip_prefix(kind))
    };
    Some(Certificate {
        common_name: subject.split(", ").find_map(|part| part.strip_prefix("CN=")).map(str::to_owned),
        names: named("DNS:").map(str::to_owned).collect(),
        addresses: named("IP Address:").filter_map(|address| address.parse().ok()).collect(),
        not_before: time(field("Not Before:")?)?,
        not_after: time(field("Not After :")?)?,
        subject,
        issuer,
    })
}

fn time(text: &str) -> Option<Timestamp> {
    TimeZone::UTC.to_timestamp(DateTime::strptime("%b %e %H:%M:%S %Y GMT", text).ok()?).ok()
}
