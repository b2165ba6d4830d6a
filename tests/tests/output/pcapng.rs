//! The packets as Wireshark and tcpdump read them.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use podpath_tests::pair::{plain, records};

use crate::incident::INCIDENTS;
use crate::{golden, has};

#[test]
fn tshark_finds_each_hop_on_its_own_interface_with_the_verdict() -> Result<()> {
    if !has("tshark") {
        return Ok(());
    }
    let file = INCIDENTS.metrics.save("pcapng", "report.pcapng")?;
    let fields = ["frame.interface_name", "frame.protocols", "vxlan.vni", "tcp.dstport", "frame.comment"];
    let mut tshark = Command::new("tshark");
    tshark.args(["-n", "-T", "fields", "-r"]).arg(file).args(fields.iter().flat_map(|field| ["-e", field]));
    let read = tshark.output()?;
    assert!(read.status.success(), "{read:?}");
    let text = String::from_utf8(read.stdout)?;

    assert_eq!(text.lines().count(), count_events(&INCIDENTS.metrics.0)?);
    assert!(text.lines().all(|line| line.contains(":tcp") && !line.contains("malformed")), "{text}");
    for words in [
        ["server-2/eth0\t", "\t4096\t10250\t", "eth0: out", "dropped on server-1"],
        ["server-1/vxlan.calico\t", "\t\t10250\t", "vxlan.calico: dropped", "default-network-policy"],
        ["server-1/pod 10.42.", "\t\t10250\t", "eth0: in", "delivered"],
    ] {
        assert!(text.lines().any(|line| words.iter().all(|it| line.contains(it))), "no {words:?} in\n{text}");
    }
    Ok(())
}

/// Several interfaces, loopback, a tunnel, and both IP versions.
#[test]
fn tcpdump_and_tshark_read_every_packet() -> Result<()> {
    if !has("tcpdump") || !has("tshark") {
        return Ok(());
    }
    for (case, protocol) in
        [("canal-incident", " IP "), ("lab-no-endpoints-from-host-udp", " IP "), ("lab-ping-ipv6", " IP6 ")]
    {
        let (folder, file) = (golden(case), tempfile::NamedTempFile::new()?);
        plain()
            .command(None)
            .arg("report")
            .arg(&folder)
            .args(["-o", "pcapng"])
            .stdout(file.reopen()?)
            .status()?;
        let read = |program: &str, args: &[&str]| -> Result<String> {
            let run =
                Command::new(program).args(["-n", "-r", "-"]).args(args).stdin(file.reopen()?).output()?;
            assert!(run.status.success(), "{case}: {run:?}");
            Ok(String::from_utf8(run.stdout)?)
        };
        let events = count_events(&folder)?;
        let dump = read("tcpdump", &["--number", "ip or ip6"])?;
        let numbered = dump.lines().filter(|line| line.trim_start().starts_with(char::is_numeric));
        assert_eq!(numbered.filter(|line| line.contains(protocol)).count(), events, "{case}:\n{dump}");
        assert_eq!(read("tshark", &["-Y", "(ip or ipv6) and not _ws.malformed"])?.lines().count(), events);
    }
    Ok(())
}

fn count_events(folder: &Path) -> Result<usize> {
    let mut events = 0;
    for entry in folder.read_dir()? {
        let file = entry?.path();
        if file.extension().is_some_and(|extension| extension == "podpath") {
            events += records(file)?.iter().filter(|record| record["record"] == "event").count();
        }
    }
    Ok(events)
}
