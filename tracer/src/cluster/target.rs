//! What the user asks to check, and from where, as typed on the command line.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use podpath_analysis::kubernetes::{Name, PortRef, Reference, suggestion};

const TARGETS: &str = "metrics, dns, cluster, svc/NS/NAME[:PORT], pod/…, deploy/…, sts/…, ds/…, ns/NAME, \
                       ingress/NS/NAME, apiservice/NAME, webhook/NAME, node/NAME:PORT, HOST:PORT (IPv6: [ADDR]:PORT) \
                       or a URL";
const BAD_PORT: &str = "a port is a number from 1 to 65535";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Metrics,
    Dns,
    Cluster,
    /// One pod, a workload or a namespace.
    Pods(Reference, Option<PortRef>),
    Service(Name, Option<PortRef>),
    Ingress(Name),
    ApiService(String),
    Webhook(String),
    Node(String, u16),
    Address(SocketAddr),
    Host(String, u16),
    Url(Url),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Url {
    pub is_https: bool,
    /// A name, or an address without brackets.
    pub host: String,
    pub port: u16,
    /// The host and the port as typed, for the `Host` header.
    pub authority: String,
    /// With the query.
    pub path: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    ApiServer,
    /// The machine that runs the check.
    Here,
    Node(String),
    Pods(Reference),
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains("://") {
            return text.parse().map(Self::Url);
        }
        let Some((written, rest)) = text.split_once('/') else {
            return match text {
                "metrics" => Ok(Self::Metrics),
                "dns" => Ok(Self::Dns),
                "cluster" => Ok(Self::Cluster),
                _ => host_and_port(text),
            };
        };
        let (path, port) = rest.split_once(':').map_or((rest, None), |(path, port)| (path, Some(port)));
        let port = port.map(str::parse).transpose()?;
        let kind = written.split('.').next().unwrap_or_default().to_lowercase();
        match (kind.as_str(), &port) {
            ("apiservice" | "apiservices", None) => return name(path).map(Self::ApiService),
            ("webhook" | "webhooks", None) => return name(path).map(Self::Webhook),
            (_, None) if kind.trim_end_matches('s').ends_with("webhookconfiguration") => {
                return name(path).map(Self::Webhook);
            }
            ("ing" | "ingress" | "ingresses", None) => {
                let (namespace, own) = path
                    .split_once('/')
                    .ok_or_else(|| format!("name the namespace too, as in {written}/default/{path}"))?;
                return Ok(Self::Ingress(Name { namespace: name(namespace)?, name: name(own)? }));
            }
            _ => {}
        }
        match (reference(written, path, TARGETS)?, port) {
            (Reference::Service(name), port) => Ok(Self::Service(name, port)),
            (Reference::Node(name), Some(PortRef::Number(port))) => Ok(Self::Node(name, port)),
            (Reference::Node(name), _) => Err(format!("a node needs a port number, as in node/{name}:10250")),
            (pods, port) => Ok(Self::Pods(pods, port)),
        }
    }
}

/// `forms` are all that may stand there.
fn reference(kind: &str, path: &str, forms: &str) -> Result<Reference, String> {
    if !Reference::is_kind(kind) {
        let as_url =
            kind.contains(['.', ':']).then(|| format!("a URL needs its scheme, as in http://{kind}/{path}"));
        return Err(as_url.unwrap_or_else(|| format!("give one of {forms}")));
    }
    path.split('/').try_for_each(|part| name(part).map(drop))?;
    format!("{kind}/{path}").parse()
}

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.is_ascii() {
            return Err("write the URL in ASCII: its host as xn--…, and its path with %".to_owned());
        }
        let uri: http::Uri = text.parse().map_err(|error| format!("that is not a URL: {error}"))?;
        let is_https = match uri.scheme_str().map(str::to_lowercase).as_deref() {
            Some("https") => true,
            Some("http") => false,
            _ => {
                return Err(
                    "a URL begins with http:// or https://; for another protocol, give HOST:PORT".to_owned()
                );
            }
        };
        let authority = uri.authority().map_or("", |authority| authority.as_str());
        if authority.contains('@') {
            return Err(
                "podpath sends no credentials; leave the user and the password out of the URL".to_owned()
            );
        }
        let written = uri.host().unwrap_or_default();
        let port = match authority[written.len()..].trim_start_matches(':') {
            "" if is_https => 443,
            "" => 80,
            port => port_number(port)?,
        };
        let host = match written.trim_matches(['[', ']']).parse() {
            Ok(address) => server_address(address)?.to_string(),
            Err(_) => dns_name(written)?,
        };
        let path =
            format!("{}{}", uri.path(), uri.query().map(|query| format!("?{query}")).unwrap_or_default());
        Ok(Self { is_https, host, port, authority: authority.to_owned(), path })
    }
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const CLIENTS: &str =
            "apiserver, here, node/NAME, pod/NS/NAME, deploy/NS/NAME, sts/…, ds/… or ns/NAME";
        let Some((kind, path)) = text.split_once('/') else {
            return match text {
                "apiserver" => Ok(Self::ApiServer),
                "here" => Ok(Self::Here),
                _ => text
                    .parse()
                    .map(|it| Self::Pods(Reference::Address(it)))
                    .map_err(|_| format!("give one of {CLIENTS}")),
            };
        };
        match reference(kind, path, CLIENTS)? {
            Reference::Node(name) => Ok(Self::Node(name)),
            Reference::Service(_) => {
                Err("a Service sends nothing; name its pods, as in deploy/NS/NAME".to_owned())
            }
            pods => Ok(Self::Pods(pods)),
        }
    }
}

fn host_and_port(text: &str) -> Result<Target, String> {
    if let Ok(bare) = text.parse::<IpAddr>() {
        return Err(format!("an address needs a port, as in {}", SocketAddr::new(bare, 443)));
    }
    let Some((host, port)) = text.rsplit_once(':') else {
        return Err(match suggestion(text, ["metrics", "dns", "cluster"].map(String::from)) {
            _ if text.contains('.') => {
                format!("a name needs a port or a scheme, as in {text}:443 or https://{text}")
            }
            near => format!("give one of {TARGETS}{near}"),
        });
    };
    let port = port_number(port)?;
    match host.trim_matches(['[', ']']).parse() {
        Ok(address) => Ok(Target::Address(SocketAddr::new(server_address(address)?, port))),
        Err(_) => Ok(Target::Host(dns_name(host)?, port)),
    }
}

fn port_number(text: &str) -> Result<u16, String> {
    text.parse().ok().filter(|&port| port != 0).ok_or_else(|| BAD_PORT.to_owned())
}

fn server_address(address: IpAddr) -> Result<IpAddr, String> {
    let is_one = !address.is_unspecified() && !address.is_multicast();
    is_one.then(|| address.to_canonical()).ok_or_else(|| "that is not the address of one server".to_owned())
}

/// A dot at its end is kept, because it turns the search path off.
pub fn dns_name(text: &str) -> Result<String, String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    if let Some(odd) = name.chars().find(|&c| !c.is_ascii_alphanumeric() && !"-_.".contains(c)) {
        return Err(format!("a DNS name can't have {odd:?} in it"));
    }
    if name.len() > 253 || !name.split('.').all(|label| (1..=63).contains(&label.len())) {
        return Err("a DNS name has at most 253 characters, and 1 to 63 between its dots".to_owned());
    }
    if name.split('.').all(|label| label.bytes().all(|byte| byte.is_ascii_digit())) {
        return Err(format!("{text} is neither an address nor a name"));
    }
    Ok(text.to_lowercase())
}

/// A name goes into the API's paths, so it must have no other characters.
pub fn name(text: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    let valid = text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(allowed);
    if valid { Ok(text.to_owned()) } else { Err(format!("{text:?} is not a Kubernetes name")) }
}

/// A query may hold a secret, so it is sent, and neither shown nor saved.
pub fn without_query(path: &str) -> &str {
    path.split('?').next().unwrap_or_default()
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix =
            |port: &Option<PortRef>| port.as_ref().map(|port| format!(":{port}")).unwrap_or_default();
        match self {
            Self::Metrics => f.write_str("metrics"),
            Self::Dns => f.write_str("dns"),
            Self::Cluster => f.write_str("cluster"),
            Self::Pods(pods, port) => write!(f, "{pods}{}", suffix(port)),
            Self::Service(name, port) => write!(f, "svc/{name}{}", suffix(port)),
            Self::Ingress(name) => write!(f, "ingress/{name}"),
            Self::ApiService(name) => write!(f, "apiservice/{name}"),
            Self::Webhook(name) => write!(f, "webhook/{name}"),
            Self::Node(name, port) => write!(f, "node/{name}:{port}"),
            Self::Address(address) => address.fmt(f),
            Self::Host(host, port) => write!(f, "{host}:{port}"),
            Self::Url(url) => {
                write!(
                    f,
                    "http{}://{}{}",
                    if url.is_https { "s" } else { "" },
                    url.authority,
                    without_query(&url.path)
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_reads_back_as_it_was_typed() {
        let forms = "metrics dns cluster pod/a/b pod/a/b:80 svc/a/b:https apiservice/v1.x.io webhook/w.x.io \
                     node/n-1:10250 10.0.0.1:53 [fd00::1]:443 deploy/a/b:http sts/a/b ds/a/b ns/a:80 ingress/a/b \
                     web.shop:80 example.test.:443 http://web/ https://[fd00::1]:8443/a/b";
        for form in forms.split_whitespace() {
            assert_eq!(form.parse::<Target>().unwrap().to_string(), form);
        }
    }

    #[test]
    fn kubectls_spellings_work_and_a_query_is_not_shown() {
        for (typed, shown) in [
            ("deployments.apps/a/b", "deploy/a/b"),
            ("Service/a/b:80", "svc/a/b:80"),
            ("ingresses.networking.k8s.io/a/b", "ingress/a/b"),
            ("validatingwebhookconfiguration/x", "webhook/x"),
            ("HTTP://web?token=secret#top", "http://web/"),
        ] {
            assert_eq!(typed.parse::<Target>().unwrap().to_string(), shown);
        }
    }

    #[test]
    fn a_near_miss_is_told_what_is_missing() {
        let misses = [
            ("pod/web", "pod/default/web"),
            ("node/n", "node/n:10250"),
            ("fd00::1", "[fd00::1]:443"),
            ("svc/a/b:70000", "1 to 65535"),
            ("svc/a/../b", "not a Kubernetes name"),
            ("0.0.0.0:80", "one server"),
            ("secret/a/b", "one of metrics"),
            ("metric", "did you mean metrics?"),
            ("example.test", "example.test:443"),
            ("example.test/health", "http://example.test/health"),
            ("10.0.0.256:80", "neither an address nor a name"),
            ("a..b:80", "between its dots"),
            ("ftp://a/", "HOST:PORT"),
            ("http://me:secret@a/", "no credentials"),
            ("http://a:99999/", "1 to 65535"),
            ("http://a b/", "not a URL"),
            ("https://bücher.test/", "xn--"),
        ];
        for (typed, hint) in misses {
            let error = typed.parse::<Target>().unwrap_err();
            assert!(error.contains(hint), "{typed}: {error}");
        }
    }
}
