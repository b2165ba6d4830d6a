//! The packets as Wireshark reads them.

use std::process::Command;

use anyhow::Result;
use podpath_tests::pair::records;

use crate::has;
use crate::incident::INCIDENTS;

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

    let mut events = 0;
    for node in ["server-1", "server-2", "server-3"] {
        let records = records(INCIDENTS.metrics.0.join(format!("{node}.podpath")))?;
        events += records.iter().filter(|record| record["record"] == "event").count();
    }
    assert_eq!(text.lines().count(), events);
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
