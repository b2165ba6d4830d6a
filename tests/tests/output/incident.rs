//! The recordings that these tests share. They are made once, in one lab.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use podpath_lab::scenarios::founding::{METRICS, PORT, SERVERS, rke2};
use podpath_lab::{Client, Cluster, Finished, Lab, Pod, Seen, Serve, Wiring, policy};
use podpath_tests::pair::plain;
use serde_json::json;

/// What a browser, a terminal, a shell or an XML parser would act on, if it were not kept as text.
pub const MARKUP: &str = "<img src=x onerror=alert(1)></pre><script>document.title=1</script>]]> `reboot` ";
const CONTROLS: &str = "\x1b]0;title\x07\x1b[2J\u{9b}\u{202e}";

pub const SCANNED: u16 = 10_000;

/// A folder of recordings and objects.
pub struct Incident(pub PathBuf);

pub struct Incidents {
    /// metrics-server answers its own node, and not the other two.
    pub metrics: Incident,
    /// A rule's comment and a pod's label hold `MARKUP` and `CONTROLS`.
    pub hostile: Incident,
    /// One connection is delivered, and then the client's node drops the reply of the next.
    pub late: Incident,
    /// `SCANNED` connections, each to another closed port.
    pub scan: Incident,
    pub quiet: Incident,
}

pub static INCIDENTS: LazyLock<Incidents> = LazyLock::new(|| record().unwrap());

impl Incident {
    pub fn report(&self, args: &[&str]) -> Result<Finished> {
        plain().report(std::slice::from_ref(&self.0), None, args)?.with_verdicts()
    }

    /// Saves the report in this format, and returns its file.
    pub fn save(&self, format: &str, name: &str) -> Result<PathBuf> {
        let file = self.0.join(name);
        let mut command = plain().command(None);
        command.arg("report").arg(&self.0).args(["-o", format]).stdout(fs::File::create(&file)?);
        anyhow::ensure!(matches!(command.status()?.code(), Some(0 | 1 | 3)), "-o {format} failed");
        Ok(file)
    }

    pub fn of(
        name: &str,
        lab: &Lab,
        nodes: &[&str],
        filter: &[&str],
        act: impl FnOnce() -> Result<()>,
    ) -> Result<Self> {
        let recording = lab.record(&plain(), nodes, filter)?;
        act()?;
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("output").join(name);
        fs::create_dir_all(&folder)?;
        for file in recording.stop()?.into_iter().chain([lab.write_objects()?]) {
            fs::copy(&file, folder.join(file.file_name().unwrap()))?;
        }
        Ok(Self(folder))
    }
}

fn record() -> Result<Incidents> {
    let [own, second, third] = SERVERS;
    let hostile_text = format!("{MARKUP}{CONTROLS}");
    let cluster = rke2(Cluster::new(Wiring::CALICO))
        .pod(Pod::new("shop/web", own))
        .pod(Pod::new("shop/client", own).label("note", &hostile_text))
        .policies([policy::new(
            "shop/guard",
            json!({"podSelector": {}, "ingress": [{"from": [{"podSelector": {"matchLabels": {"note": "x"}}}]}]}),
        )]);
    let lab = Lab::up(cluster)?;
    let _server = lab.serve(METRICS, Serve::Tcp, PORT)?;
    let call = |from, to, port, seen| {
        assert_eq!(Client::tcp((lab.ip(to)?, port)).awaiting(seen).run(lab.at(from)?)?.seen, seen);
        Ok(())
    };

    let metrics = Incident::of("metrics", &lab, &SERVERS, &["--port", "10250"], || {
        call(own, METRICS, PORT, Seen::Answered)?;
        call(second, METRICS, PORT, Seen::Timeout)?;
        call(third, METRICS, PORT, Seen::Timeout)
    })?;
    let rule = [
        "-I",
        "INPUT",
        "-p",
        "tcp",
        "--dport",
        "81",
        "-m",
        "comment",
        "--comment",
        &hostile_text,
        "-j",
        "REJECT",
    ];
    lab.at(own)?.feed("iptables-nft", &rule, "")?;
    let hostile = Incident::of("hostile", &lab, &[own], &["--port", "80", "--port", "81"], || {
        call("client", "web", 80, Seen::Timeout)?;
        call(second, own, 81, Seen::Refused)
    })?;
    let _late_server = lab.serve(own, Serve::Tcp, 82)?;
    let late = Incident::of("late", &lab, &[own, second], &["--port", "82"], || {
        call(second, own, 82, Seen::Answered)?;
        lab.at(second)?.run("iptables-nft -I INPUT -p tcp --sport 82 --tcp-flags SYN SYN -j DROP")?;
        call(second, own, 82, Seen::Timeout)
    })?;
    let scan = Incident::of("scan", &lab, &[third], &["--to", "127.0.0.2"], || {
        lab.at(third)?.enter(|| {
            for port in 1..=SCANNED {
                assert!(TcpStream::connect(("127.0.0.2", port)).is_err());
                // Slowly enough that a busy machine's trace loses none.
                std::thread::sleep(Duration::from_micros(300));
            }
            Ok(())
        })
    })?;
    let quiet = Incident::of("quiet", &lab, &[third], &["--port", "9"], || Ok(()))?;
    Ok(Incidents { metrics, hostile, late, scan, quiet })
}
