//! A port of a pod or a Service, and the application protocol that it probably serves.

use std::fmt;

use podpath_analysis::diagnose::check::AppProtocol;
use podpath_analysis::kubernetes::{ContainerPort, ServicePort};
use podpath_recording::Proto;

const TLS_PORTS: [u16; 9] = [2379, 2380, 6443, 8443, 9345, 9443, 10250, 10257, 10259];

#[derive(Clone, Copy)]
pub struct ServerPort<'a> {
    pub name: &'a str,
    pub number: u16,
    pub proto: Proto,
    /// A Service's `appProtocol`.
    declared_protocol: &'a str,
}

impl ServerPort<'_> {
    pub fn unnamed(number: u16, proto: Proto) -> Self {
        Self { name: "", number, proto, declared_protocol: "" }
    }

    pub fn needs_http_2(self) -> bool {
        ["grpc", "h2c", "http2"]
            .iter()
            .any(|word| self.name.contains(word) || self.declared_protocol.contains(word))
    }

    /// Kubernetes requires only the transport. The rest is a guess, and a wrong one costs an error in a server's log.
    pub fn app_protocol(self) -> AppProtocol {
        let mentions = |word| self.name.contains(word) || self.declared_protocol.contains(word);
        let dns = self.number == 53 || matches!(self.name, "dns" | "dns-tcp" | "dns-udp");
        match self.proto {
            Proto::UDP if dns => AppProtocol::Dns,
            Proto::UDP => AppProtocol::Udp,
            _ if dns => AppProtocol::DnsOverTcp,
            _ if mentions("https") || self.name == "websecure" => AppProtocol::Https,
            _ if mentions("tls") => AppProtocol::Tls,
            _ if mentions("http") || matches!(self.number, 80 | 8080) => AppProtocol::Http,
            _ if self.number == 443 => AppProtocol::Https,
            _ if TLS_PORTS.contains(&self.number) => AppProtocol::Tls,
            _ => AppProtocol::Tcp,
        }
    }
}

impl<'a> From<&'a ServicePort> for ServerPort<'a> {
    fn from(port: &'a ServicePort) -> Self {
        Self {
            name: &port.name,
            number: port.port,
            proto: port.protocol.0,
            declared_protocol: &port.app_protocol,
        }
    }
}

impl<'a> From<&'a ContainerPort> for ServerPort<'a> {
    fn from(port: &'a ContainerPort) -> Self {
        Self { name: &port.name, ..Self::unnamed(port.container_port, port.protocol.0) }
    }
}

impl fmt::Display for ServerPort<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            "" => write!(f, "{}/{}", self.number, self.proto),
            name => write!(f, "{}/{} ({name})", self.number, self.proto),
        }
    }
}

pub fn describe<'a>(ports: impl IntoIterator<Item = impl Into<ServerPort<'a>>>) -> String {
    let ports: Vec<_> = ports.into_iter().map(|port| port.into().to_string()).collect();
    if ports.is_empty() { "none".to_owned() } else { ports.join(", ") }
}
