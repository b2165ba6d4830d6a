//! Whether a request goes through a proxy, by the rules of Go, which kubectl and most programs in a cluster follow.
//! A proxy's address may hold a password, so only the variable's name is ever told.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

/// A request as its proxy rules see it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub is_https: bool,
    /// Without brackets.
    pub host: String,
    pub port: u16,
}

impl Request {
    /// The variable that sends it to a proxy, and its value.
    pub fn proxy(&self, environment: impl Fn(&str) -> Option<String>) -> Option<(&'static str, String)> {
        let first_set = |names: [&'static str; 2]| {
            names
                .into_iter()
                .find_map(|name| Some((name, environment(name).filter(|value| !value.is_empty())?)))
        };
        let exempt = first_set(["NO_PROXY", "no_proxy"]).unwrap_or_default().1;
        let is_local =
            self.host == "localhost" || self.host.parse::<IpAddr>().is_ok_and(|it| it.is_loopback());
        let is_direct = is_local || exempt.split(',').any(|entry| self.matches(&entry.trim().to_lowercase()));
        first_set(self.variables()).filter(|_| !is_direct)
    }

    fn variables(&self) -> [&'static str; 2] {
        if self.is_https { ["HTTPS_PROXY", "https_proxy"] } else { ["HTTP_PROXY", "http_proxy"] }
    }

    /// `example.com` covers itself and its subdomains, and `.example.com` only the subdomains.
    fn matches(&self, entry: &str) -> bool {
        let address = self.host.parse::<IpAddr>().ok();
        if let Ok(range) = entry.parse::<IpNet>() {
            return address.is_some_and(|it| range.contains(&it));
        }
        let with_port = entry.rsplit_once(':').filter(|_| entry.parse::<IpAddr>().is_err());
        let (pattern, port) = with_port.map_or((entry, None), |(host, port)| (host, Some(port)));
        let (pattern, host) = (pattern.trim_matches(['[', ']']), self.host.to_lowercase());
        let is_host = match (pattern.parse::<IpAddr>(), pattern.strip_prefix('*').unwrap_or(pattern)) {
            (Ok(own), _) => address == Some(own),
            (_, "") => pattern == "*",
            (_, domain) if domain.starts_with('.') => host.ends_with(domain),
            (_, domain) => host == domain || host.ends_with(&format!(".{domain}")),
        };
        is_host && port.is_none_or(|port| port == self.port.to_string())
    }

    /// A sentence, if a container in the pod's manifest would or might send it to a proxy.
    pub fn note_for(&self, pod: &str, manifest: &Value) -> Option<String> {
        let containers = manifest["spec"]["containers"].as_array()?;
        containers.iter().find_map(|container| {
            let entry = |name: &str| container["env"].as_array()?.iter().rev().find(|entry| entry["name"] == name);
            let is_indirect = |name: &str| entry(name).is_some_and(|entry| entry.get("valueFrom").is_some());
            let value = |name: &str| match is_indirect(name) {
                true => self.variables().contains(&name).then(|| "unknown".to_owned()),
                false => entry(name)?["value"].as_str().map(str::to_owned),
            };
            let (variable, _) = self.proxy(value)?;
            let coverage = match ["NO_PROXY", "no_proxy"].into_iter().any(is_indirect) {
                true => "comes from another object, and may not cover",
                false => "does not cover",
            };
            Some(format!(
                "The container {} of {pod} sets {variable}, and its NO_PROXY {coverage} {}. A program that follows \
                 those sends this request to the proxy; podpath connected directly.",
                container["name"].as_str().unwrap_or_default(),
                self.host
            ))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (host, no_proxy, is_proxied) in [
            ("127.0.0.1", "", false),
            ("localhost", "", false),
            ("10.0.0.1", "", true),
            ("10.0.0.1", "a.test,,10.0.0.0/8,", false),
            ("10.0.0.1", "10.0.0.1:443", true),
            ("10.0.0.1", "*", false),
            ("fd00::1", "[fd00::1]:6443", false),
            ("api.Example.com", "example.com", false),
            ("badexample.com", "example.com", true),
            ("example.com", ".example.com", true),
            ("a.example.com", " *.example.com:6443", false),
            ("web.shop", ".svc,.cluster.local,", true),
        ] {
            let request = Request { is_https: true, host: host.into(), port: 6443 };
            let environment = |name: &str| match name {
                "https_proxy" => Some("http://proxy".to_owned()),
                "NO_PROXY" => Some(no_proxy.to_owned()),
                _ => None,
            };
            assert_eq!(request.proxy(environment).is_some(), is_proxied, "{host} with {no_proxy}");
        }
    }
}
