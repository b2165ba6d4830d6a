//! Real traffic from the pod `client` on node `a` to the pod `web` on node `b`, captured in many ways at once.
//! `PODPATH_CAPTURES_KEEP` names a folder to copy the files to.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Result, ensure};
use podpath_lab::wire::{Conditions, Counts, Middlebox, Toward};
use podpath_lab::{Client, Cluster, Family, Lab, Scratch, Seen, Serve, Wiring, in_parallel};
use podpath_tests::pair::{CLOSED, OPEN, Pair, plain};

use crate::tcpdump::Tcpdump;

/// In every payload.
pub const CANARY: &[u8] = b"PAYLOAD-CANARY-7f3a9c";
pub const ONE_WAY_DELAY: Duration = Duration::from_millis(10);

/// Each flow's client port.
pub mod port {
    pub const HEALTHY: u16 = 40001;
    pub const IPV6: u16 = 40002;
    pub const REFUSED: u16 = 40003;
    /// A rule on `b` drops it.
    pub const DROPPED: u16 = 40004;
    /// The wire loses it, after it passed a connection to the same port.
    pub const LOST: u16 = 40005;
    /// The wire loses it, and nothing like it ever passed.
    pub const BLOCKED: u16 = 40006;
    pub const MUTE: u16 = 40007;
    pub const DNS: u16 = 40008;
    pub const UDP_REFUSED: u16 = 40009;
    pub const FRAGMENTS: u16 = 40010;
    pub const REPLY_LOST: u16 = 40011;
    pub const RESET: u16 = 40012;
    /// The wire loses some segments of its upload.
    pub const LOSSY: u16 = 40013;
    pub const LAST: u16 = 40014;
}

const FILTERED: u16 = 8082;
const BLOCKED: u16 = 8083;
const MUTE: u16 = 8084;
const ECHO: u16 = 8085;

pub struct Session {
    folder: Scratch,
    /// What the wire did from `a` to `b` during the lossy upload.
    pub upload: Counts,
}

/// In VXLAN.
pub static OVERLAY: LazyLock<Option<Session>> =
    LazyLock::new(|| Session::if_possible("overlay", Wiring::CALICO));
/// Without a tunnel.
pub static ROUTED: LazyLock<Option<Session>> =
    LazyLock::new(|| Session::if_possible("routed", Wiring::DIRECT));

/// Says so if the tests cannot run here.
pub fn can_run() -> bool {
    let has_tools = ["tcpdump", "tshark", "editcap", "mergecap", "dumpcap"]
        .iter()
        .all(|tool| Path::new("/usr/bin").join(tool).exists());
    if !has_tools || !nix::unistd::geteuid().is_root() || !Path::new("/dev/net/tun").exists() {
        podpath_tests::skip("root, /dev/net/tun, tcpdump and tshark");
        return false;
    }
    true
}

impl Session {
    fn if_possible(name: &str, wiring: Wiring) -> Option<Self> {
        can_run().then(|| Self::capture(name, wiring).expect("the lab's captures"))
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// As in `nic/a.pcap trace/b.podpath`.
    pub fn files(&self, names: &str) -> Vec<PathBuf> {
        names.split(' ').map(|name| self.folder().join(name)).collect()
    }

    fn capture(name: &str, wiring: Wiring) -> Result<Self> {
        let pair = Pair::of(Cluster { dual_stack: true, ..Pair::cluster(wiring) })?;
        let (lab, folder) = (&pair.lab, Scratch::new()?);
        lab.wire()?;
        lab.at("b")?.run(&format!("iptables-nft -I FORWARD -p tcp --dport {FILTERED} -j DROP"))?;
        let _servers = [
            lab.serve("web", Serve::Mute, MUTE)?,
            lab.serve("web", Serve::Dns, 53)?,
            lab.serve("web", Serve::Udp, ECHO)?,
        ];
        let file = |name: &str| -> Result<PathBuf> {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap_or(&path))?;
            Ok(path)
        };
        let recording = lab.record(&plain(), &["a", "b"], &[""; 0])?;
        let mut captures = vec![
            Tcpdump::start(lab.at("a")?, "-i eth0", &file("nic/a.pcap")?)?,
            Tcpdump::start(lab.at("b")?, "-i eth0 --time-stamp-precision nano", &file("nic/b.pcap")?)?,
            Tcpdump::start(lab.at("a")?, "-i any -y LINUX_SLL2", &file("any/a.pcap")?)?,
            Tcpdump::start(lab.at("b")?, "-i any -y LINUX_SLL -s 160", &file("any/b.pcap")?)?,
            Tcpdump::start(lab.at("client")?, "-i eth0", &file("pod/client.pcap")?)?,
            Tcpdump::start(lab.at("a")?, "-i eth0 -Q out", &file("out/a.pcap")?)?,
            Tcpdump::of(lab.at("b")?, "dumpcap -q -B 16 -i lo -i eth0 -w -", &file("dumpcap/b.pcapng")?)?,
        ];
        captures.iter_mut().try_for_each(Tcpdump::ready)?;
        let upload = traffic(lab)?;
        for trace in recording.stop()? {
            fs::copy(&trace, file(&format!("trace/{}", trace.file_name().unwrap_or_default().display()))?)?;
        }
        captures.into_iter().try_for_each(Tcpdump::stop)?;
        fs::copy(lab.write_objects()?, file("cluster.json")?)?;
        if let Some(keep) = std::env::var_os("PODPATH_CAPTURES_KEEP") {
            crate::run(folder.path(), &format!("cp -r . {}", Path::new(&keep).join(name).display()))?;
        }
        Ok(Self { folder, upload })
    }
}

fn traffic(lab: &Lab) -> Result<Counts> {
    let (wire, web) = (lab.wire()?, lab.ip("web")?);
    let call = |client: Client, sport: u16, expected: Seen| {
        let attempt = client.source_port(sport).awaiting(expected).run(lab.at("client")?)?;
        ensure!(attempt.seen == expected, "the client on port {sport} saw {:?}", attempt.seen);
        Ok(())
    };
    let (tcp, udp) =
        (|port| Client::tcp((web, port)).payload(CANARY), |port| Client::udp((web, port)).payload(CANARY));
    let delayed = || Conditions::default().delay(ONE_WAY_DELAY);
    // The first packets wait for neighbours.
    let web6 = lab.cluster.ip("web", Family::V6)?;
    call(Client::ping(web).payload(CANARY), 0, Seen::Answered)?;
    let is_lost = |packet: &podpath_lab::wire::Packet| {
        packet.inner.has_port(port::LOST) || packet.inner.has_port(BLOCKED)
    };
    wire.set_from_to("a", "b", delayed().drop_if(is_lost))?;
    wire.set_from_to("b", "a", delayed().drop_if(|packet| packet.inner.has_port(port::REPLY_LOST)))?;
    let calls = [
        (tcp(OPEN), port::HEALTHY, Seen::Answered),
        (Client::tcp((web6, OPEN)).payload(CANARY), port::IPV6, Seen::Answered),
        (tcp(CLOSED), port::REFUSED, Seen::Refused),
        (tcp(FILTERED), port::DROPPED, Seen::Timeout),
        (tcp(OPEN), port::LOST, Seen::Timeout),
        (tcp(BLOCKED), port::BLOCKED, Seen::Timeout),
        (tcp(OPEN), port::REPLY_LOST, Seen::Timeout),
        (tcp(MUTE), port::MUTE, Seen::Silence),
        (udp(53), port::DNS, Seen::Answered),
        (udp(CLOSED), port::UDP_REFUSED, Seen::Refused),
        (udp(ECHO).payload(CANARY.repeat(200)), port::FRAGMENTS, Seen::Answered),
    ];
    in_parallel::<_, _, Vec<()>>(calls, |(client, sport, expected)| call(client, sport, expected))?;

    let is_hit = |packet: &podpath_lab::wire::Packet| packet.inner.payload > 500 && packet.number % 16 == 7;
    wire.set_from_to("a", "b", delayed().drop_if(move |packet| is_hit(packet) && packet.number < 50))?;
    wire.reset_counts();
    let mut stream = Client::tcp((web, OPEN)).source_port(port::LOSSY).connect(lab.at("client")?)?;
    let mut data = CANARY.repeat(4000);
    stream.write_all(&data)?;
    stream.read_exact(&mut data)?;
    stream.shutdown(std::net::Shutdown::Write)?;
    stream.read_to_end(&mut data)?;
    wire.drain()?;
    let upload = wire.counts("a", "b")?;

    wire.set_from_to("a", "b", delayed())?;
    wire.set_middlebox(Some(Middlebox::ResetsFirstData(Toward::Both)));
    call(tcp(OPEN), port::RESET, Seen::Reset)?;
    wire.set_middlebox(None);
    call(tcp(OPEN), port::LAST, Seen::Answered)?;
    wire.drain()?;
    Ok(upload)
}
