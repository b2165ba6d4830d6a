//! Rancher's bundle of nodes with real Felix's rules, from the golden recordings. Needs no root.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use podpath_recording::{DumpSource, Reader, Record, RouteKind, Snapshot, TABLE_MAIN};

use crate::{doctor, findings, fixture};

fn write_bundle(node: &Snapshot, folder: &Path) -> Result<()> {
    let (mut links, mut routes) = (String::new(), String::new());
    for link in &node.links {
        let master = link.master.and_then(|it| node.link(it)).map(|it| format!(" master {}", it.name));
        writeln!(
            links,
            "{}: {}: <UP,LOWER_UP> mtu {}{}",
            link.index,
            link.name,
            link.mtu,
            master.unwrap_or_default()
        )?;
        if link.to_pod {
            writeln!(links, "    link/ether ee:ee:ee:ee:ee:ee link-netnsid 0")?;
        }
        for own in node.addresses.iter().filter(|own| own.device == link.index) {
            writeln!(links, "    inet {}", own.net)?;
        }
    }
    for route in node.routes.iter().filter(|route| route.table == TABLE_MAIN) {
        write!(
            routes,
            "{}{}",
            if route.kind == RouteKind::Blackhole { "blackhole " } else { "" },
            route.destination
        )?;
        for hop in route.next_hops.iter().take(1) {
            hop.gateway.iter().try_for_each(|gateway| write!(routes, " via {gateway}"))?;
            node.link(hop.device).iter().try_for_each(|link| write!(routes, " dev {}", link.name))?;
        }
        writeln!(routes, " proto {}", route.protocol)?;
    }
    let firewall = node.firewall.as_ref().context("no rules")?;
    let longest = |sources: &[DumpSource]| {
        let texts = sources.iter().filter_map(|&source| Some(firewall.text_of(source)?.printed()));
        texts.max_by_key(String::len).unwrap_or_default()
    };
    fs::create_dir_all(folder)?;
    for (name, text) in [
        ("ipaddrshow", links),
        ("iproute", routes),
        ("iptablessave", longest(&[DumpSource::IptablesLegacy, DumpSource::IptablesNft])),
        ("nft_ruleset", longest(&[DumpSource::Nftables])),
    ] {
        fs::write(folder.join(name), text)?;
    }
    Ok(())
}

#[test]
fn with_the_objects_the_incident_is_found_and_its_fix_is_not() -> Result<()> {
    for (case, is_faulty) in [
        ("felix-3.27-nft-incident", true),
        ("felix-3.27-legacy-incident-service", true),
        ("felix-3.30-nft-crosssubnet-incident", true),
        ("felix-3.30-nftables-reject-incident", true),
        ("felix-3.32-nft-flowlogs-incident", true),
        ("canal-incident", true),
        ("canal-oldchart-incident", true),
        ("canal-hostgw-incident", true),
        ("k3s-incident", true),
        ("felix-3.32-nft-incident-rke2-fix", false),
    ] {
        let (golden, folder) = (fixture("golden").join(case), tempfile::tempdir()?);
        let records = Reader::open(&golden.join("server-1.podpath"))?.collect::<Result<Vec<_>, _>>()?;
        let last = records.iter().rev().find_map(|record| match record {
            Record::Snapshot(snapshot) if snapshot.is_full_of_node() => Some(snapshot),
            _ => None,
        });
        write_bundle(last.context("no snapshot")?, &folder.path().join("networking"))?;
        let checkup = doctor(&[folder.path(), Path::new("--objects"), &golden.join("objects.yaml")])?;
        let mut found = findings(&checkup);
        found.retain(|it| it.starts_with("firewall"));
        assert_eq!(found.len(), usize::from(is_faulty), "{case}: {checkup:#}");
        assert!(
            found.iter().all(|it| it.starts_with("firewall server-1 network_policy")),
            "{case}: {checkup:#}"
        );
    }
    Ok(())
}
