//! The outputs that have one entry a line: neighbours, the FDB, sockets, IPVS and sysctls.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use podpath_recording::{
    FdbEntry, IfIndex, Listener, Neighbour, Proto, Section, Snapshot, VirtualServer, Vni,
};

use crate::output::{Family, Output, Outputs};

pub fn after<'a>(words: &[&'a str], key: &str) -> Option<&'a str> {
    words.iter().skip_while(|word| **word != key).nth(1).copied()
}

fn rows(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines().map(|line| line.split_whitespace().collect())
}

pub fn can_use(output: &Output, text: &str) -> bool {
    match output {
        Output::Neighbours(_) | Output::Fdb => text.trim().is_empty() || text.contains(" dev "),
        Output::Sockets(_) => text.contains("Recv-Q"),
        Output::VirtualServers => text.contains("Prot LocalAddress:Port"),
        Output::Sysctls => text.contains("net.ipv4."),
        Output::Forwarding => text.trim().parse::<u8>().is_ok(),
        _ => false,
    }
}

pub fn add_all(outputs: &Outputs, snapshot: &mut Snapshot) {
    let devices: HashMap<String, IfIndex> =
        snapshot.links.iter().map(|it| (it.name.clone(), it.index)).collect();
    let device = |words: &[&str]| devices.get(after(words, "dev")?).copied();
    for (output, text) in outputs {
        let section = match output {
            Output::Neighbours(family) => {
                snapshot.neighbours.extend(rows(text).filter_map(|words| neighbour(&words, device(&words)?)));
                (*family != Family::V6).then_some(Section::Neighbours)
            }
            Output::Fdb => {
                snapshot.fdb.extend(rows(text).filter_map(|words| fdb_entry(&words, device(&words)?)));
                Some(Section::Fdb)
            }
            Output::Sockets(_) => {
                snapshot.listeners.extend(rows(text).filter_map(|words| listener(&words)));
                Some(Section::Listeners)
            }
            Output::VirtualServers => {
                snapshot.virtual_servers = virtual_servers(text);
                Some(Section::VirtualServers)
            }
            Output::Sysctls => {
                let settings = text
                    .lines()
                    .filter(|line| line.starts_with("net."))
                    .filter_map(|it| it.split_once(" = "));
                snapshot
                    .sysctls
                    .extend(settings.map(|(name, value)| (name.to_owned(), value.trim().to_owned())));
                Some(Section::Sysctls)
            }
            Output::Forwarding => {
                snapshot.sysctls.insert("net.ipv4.ip_forward".into(), text.trim().into());
                None
            }
            _ => None,
        };
        snapshot.sections.extend(section);
    }
}

fn neighbour(words: &[&str], device: IfIndex) -> Option<Neighbour> {
    let state = words.iter().rfind(|word| word.bytes().all(|byte| byte.is_ascii_uppercase()));
    Some(Neighbour {
        device,
        address: words.first()?.parse().ok()?,
        mac: after(words, "lladdr").map(str::to_lowercase),
        state: state.map_or("none".into(), |state| state.to_lowercase()),
    })
}

fn fdb_entry(words: &[&str], device: IfIndex) -> Option<FdbEntry> {
    Some(FdbEntry {
        device,
        mac: words.first()?.to_lowercase(),
        remote: after(words, "dst")?.parse().ok()?,
        port: after(words, "port").and_then(|port| port.parse().ok()),
        vni: after(words, "vni").and_then(|vni| vni.parse().ok()).map(Vni),
    })
}

/// `ss` prints a socket that takes both IP versions as `*`, and one that takes only IPv6 as `[::]`.
fn listener(words: &[&str]) -> Option<Listener> {
    let (proto, queued, backlog, local) = match *words {
        ["tcp", "LISTEN", queued, backlog, local, ..] => {
            (Proto::TCP, queued.parse().ok()?, backlog.parse().ok(), local)
        }
        ["udp", "UNCONN", _, _, local, ..] => (Proto::UDP, 0, None, local),
        _ => return None,
    };
    let (host, port) = local.rsplit_once(':')?;
    let address = match host.split('%').next()?.trim_matches(['[', ']']) {
        "*" => IpAddr::from(Ipv6Addr::UNSPECIFIED),
        address => address.parse::<IpAddr>().ok()?.to_canonical(),
    };
    Some(Listener { proto, address, port: port.parse().ok()?, queued, backlog, ipv6_only: host == "[::]" })
}

/// Those that no process has, as a tunnel's.
pub fn kernel_udp_ports(outputs: &Outputs) -> BTreeSet<u16> {
    let lists = outputs.iter().filter(|(output, _)| matches!(output, Output::Sockets(_)));
    let unowned = lists
        .flat_map(|(_, text)| rows(text))
        .filter(|words| !words.iter().any(|it| it.starts_with("users:")));
    unowned
        .filter_map(|words| listener(&words))
        .filter(|it| it.proto == Proto::UDP)
        .map(|it| it.port)
        .collect()
}

fn virtual_servers(text: &str) -> Vec<VirtualServer> {
    let (mut servers, mut is_of_last) = (Vec::<VirtualServer>::new(), false);
    for words in rows(text) {
        let address = words.get(1).and_then(|word| word.parse::<SocketAddr>().ok());
        let proto = match words[..] {
            ["->", _, _, weight, ..] => {
                let backend = address.filter(|_| is_of_last && weight != "0");
                servers.last_mut().into_iter().for_each(|server| server.backends.extend(backend));
                continue;
            }
            ["TCP", ..] => Some(Proto::TCP),
            ["UDP", ..] => Some(Proto::UDP),
            ["SCTP", ..] => Some(Proto::SCTP),
            _ => None,
        };
        let server =
            proto.zip(address).map(|(proto, address)| VirtualServer { proto, address, backends: Vec::new() });
        is_of_last = server.is_some();
        servers.extend(server);
    }
    servers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backend_belongs_to_the_server_above_it_and_counts_only_with_a_weight() {
        let servers = virtual_servers(
            "Prot LocalAddress:Port Scheduler Flags
               -> RemoteAddress:Port Forward Weight ActiveConn InActConn
             TCP [fd00::1]:443 rr persistent 10800
               -> [fd00:1::2]:6443 Masq 1 3 0
               -> [fd00:1::3]:6443 Masq 0 1 0
             FWM 7 rr
               -> 10.0.0.9:0 Route 1 0 0",
        );
        let (address, backend) = ("[fd00::1]:443".parse().unwrap(), "[fd00:1::2]:6443".parse().unwrap());
        assert_eq!(servers, [VirtualServer { proto: Proto::TCP, address, backends: vec![backend] }]);
    }

    #[test]
    fn the_addresses_of_listeners() {
        let bound = |local: &str| {
            let found = listener(&["tcp", "LISTEN", "0", "4096", local, "*:*"]).unwrap();
            (found.address.to_string(), found.ipv6_only)
        };
        for (local, address, ipv6_only) in [
            ("*:1", "::", false),
            ("[::]:1", "::", true),
            ("127.0.0.53%lo:1", "127.0.0.53", false),
            ("[::ffff:10.0.0.1]:1", "10.0.0.1", false),
            ("[fe80::1]%eth0:1", "fe80::1", false),
        ] {
            assert_eq!(bound(local), (address.to_owned(), ipv6_only));
        }
    }
}
