//! IPVS's virtual servers, which stand for Services in that mode of kube-proxy.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::{fs, io};

use podpath_recording::{Proto, VirtualServer};

/// The file is there only if the module is loaded, which a netlink request would do.
pub fn read() -> io::Result<Vec<VirtualServer>> {
    match fs::read_to_string("/proc/thread-self/net/ip_vs") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        table => Ok(parse(&table?)),
    }
}

fn parse(table: &str) -> Vec<VirtualServer> {
    // A server that is known by a firewall mark has no address, and its backends are nobody else's.
    let mut servers: Vec<Option<VirtualServer>> = Vec::new();
    for line in table.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["->", backend, _, weight, ..] => {
                if let Some(Some(server)) = servers.last_mut() {
                    server.backends.extend(socket(backend).filter(|_| weight != "0"));
                }
            }
            [proto, address, ..] => servers.push(server(proto, address)),
            _ => {}
        }
    }
    servers.into_iter().flatten().collect()
}

fn server(proto: &str, address: &str) -> Option<VirtualServer> {
    let proto = [Proto::TCP, Proto::UDP, Proto::SCTP]
        .into_iter()
        .find(|it| it.to_string().eq_ignore_ascii_case(proto))?;
    Some(VirtualServer { proto, address: socket(address)?, backends: Vec::new() })
}

/// `0A2B000A:0050` or `[fd00:0000:…]:0050`.
fn socket(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.rsplit_once(':')?;
    let address = match address.strip_prefix('[') {
        Some(ipv6) => ipv6.strip_suffix(']')?.parse().ok()?,
        None => IpAddr::from(Ipv4Addr::from(u32::from_str_radix(address, 16).ok()?)),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_has_the_backends_that_take_new_connections() {
        let table = "\
IP Virtual Server version 1.2.1 (size=4096)
Prot LocalAddress:Port Scheduler Flags
  -> RemoteAddress:Port Forward Weight ActiveConn InActConn
TCP  0A2B000A:0050 rr
  -> 0A2A8AC8:1F90      Masq    1      0          0
  -> 0A2A8AC9:1F90      Masq    0      3          0
UDP  [fd00:0043:0000:0000:0000:0000:0000:000a]:0035 rr
FWM  00000001 rr
  -> 0A2A8ACA:1F90      Masq    1      0          0
";
        let shown = |it: &VirtualServer| format!("{} {} {:?}", it.proto, it.address, it.backends);
        let servers: Vec<_> = parse(table).iter().map(shown).collect();
        assert_eq!(servers, ["tcp 10.43.0.10:80 [10.42.138.200:8080]", "udp [fd00:43::a]:53 []"]);
    }
}
