//! A Service, a bridge and offloaded packets: one packet has other addresses and other sizes in each capture.

use std::io::{Read, Write};
use std::net::Shutdown;

use anyhow::Result;
use podpath_lab::{Client, Protocol, Service, Wiring};
use podpath_tests::pair::{OPEN, Pair, list};

use crate::session::can_run;
use crate::tcpdump::Tcpdump;
use crate::{brief, report, run};

const BYTES: usize = 3 << 20;

#[test]
fn a_transfer_through_a_service_is_one_healthy_flow_in_any_set_of_captures() -> Result<()> {
    if !can_run() {
        return Ok(());
    }
    let pair = Pair::of(
        Pair::cluster(Wiring::FLANNEL)
            .service(Service::new("shop", Protocol::Tcp, 80, OPEN).selecting("app", "web")),
    )?;
    let (lab, folder) = (&pair.lab, pair.lab.scratch().path());
    // The wire segments packets, so the two nodes see them in different sizes.
    lab.wire()?;
    let points = [
        ("client", "-i eth0"),
        ("a", "-i any -y LINUX_SLL"),
        ("b", "-i any -y LINUX_SLL2"),
        ("web", "-i eth0"),
    ];
    let start = |(place, args): (&str, &str)| {
        Tcpdump::start(lab.at(place)?, &format!("{args} -s 200"), &folder.join(format!("{place}.pcap")))
    };
    let mut captures = points.map(start).into_iter().collect::<Result<Vec<_>>>()?;
    captures.iter_mut().try_for_each(Tcpdump::ready)?;
    let service = lab.ip("svc/shop")?;
    let mut stream = Client::tcp((service, 80)).connect(lab.at("client")?)?;
    let mut data = vec![0; 32 << 10];
    for _ in 0..BYTES / data.len() {
        stream.write_all(&data)?;
        stream.read_exact(&mut data)?;
    }
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_end(&mut data)?;
    lab.wire()?.drain()?;
    captures.into_iter().try_for_each(Tcpdump::stop)?;
    assert!(!run(folder, "tcpdump -n -r client.pcap greater 9000")?.is_empty(), "nothing was offloaded");
    assert_eq!(lab.wire()?.counts("a", "b")?.lost, 0);

    for places in ["client a b web", "a b", "client b", "client web"] {
        let report =
            report(&Vec::from_iter(places.split(' ').map(|place| folder.join(format!("{place}.pcap")))))?;
        let [flow] = list(&report["flows"]) else { panic!("{places}: {report:#}") };
        assert_eq!(brief(flow), format!("delivered - {}", places.rsplit(' ').next().unwrap_or_default()));
        assert_eq!((&flow["dst"], &flow["server"]["port"]), (&service.to_string().into(), &OPEN.into()));
        let mut passed: Vec<_> = list(&flow["hops"])
            .iter()
            .filter(|hop| hop["direction"] == "request")
            .map(|hop| &hop["node"])
            .collect();
        passed.dedup();
        assert_eq!(passed, Vec::from_iter(places.split(' ')));
        let paths = list(&report["paths"]);
        assert!(
            !paths.is_empty() && paths.iter().all(|path| path["sent"] == path["arrived"]),
            "{places}: {paths:#?}"
        );
    }
    Ok(())
}
