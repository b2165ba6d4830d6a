//! The collectors' files of one small node, in both backends. Needs no root.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use podpath_tests::pair::{assert_refused, list};

use crate::{doctor, findings, fixture, missing, run, status, text};

const TO_KUBELET: &str = "explain --from 172.31.4.46 --to 172.31.1.58:10250 -o json --bundle";
const TO_POD: &str = "explain --from 10.42.81.192 --to 10.42.0.7:80 -o json --bundle";

/// The bundle's folder, with the name that Rancher's collector gives it.
pub fn copy(name: &str, to: &Path) -> Result<PathBuf> {
    let folder = to.join("node-1-2026-01-31_08_15_00");
    assert!(Command::new("cp").arg("-r").arg(fixture("bundles").join(name)).arg(&folder).status()?.success());
    Ok(folder)
}

#[test]
fn every_bundle_shows_the_hosts_firewall_and_only_one_with_the_sets_shows_the_policy() -> Result<()> {
    for backend in ["legacy", "nft"] {
        for name in ["rancher", "network.txt", "calico-node", "calico-cluster", "sos", ""] {
            let bundle = [fixture("bundles").join(backend).join(name)];
            let (checkup, answer) = (doctor(&bundle)?, run(TO_KUBELET, &bundle)?.json()?);
            assert!(findings(&checkup)[0].ends_with(" firewall in"), "{bundle:?}: {checkup:#}");
            assert_eq!(
                (status(&checkup, "forwarding"), text(&answer["rule"]["table"])),
                ("unknown", "hostfw")
            );
            assert!(missing(&checkup).contains(&"sysctl -a") && checkup["nodes"].is_null(), "{checkup:#}");
            // supportconfig has only nft's view of iptables-nft, which hides the set's name.
            let is_open = matches!((backend, name), (_, "rancher" | "sos") | ("nft", "network.txt"));
            assert_eq!(
                run(TO_POD, &bundle)?.json()?["result"],
                if is_open { "unknown" } else { "drop" },
                "{bundle:?}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_file_with_only_an_error_is_a_missing_file() -> Result<()> {
    for entry in fs::read_dir(fixture("bundles/nft/rancher/networking"))? {
        let folder = tempfile::tempdir()?;
        let bundle = [copy("nft/rancher", folder.path())?];
        let file = bundle[0].join("networking").join(entry?.file_name());
        fs::write(&file, "logs-collector.sh: line 321: tool: command not found\n")?;
        let with_error = doctor(&bundle)?;
        fs::remove_file(&file)?;
        assert_eq!(with_error, doctor(&bundle)?, "{file:?}");
    }
    Ok(())
}

#[test]
fn files_that_went_through_windows_give_the_same_answer() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let bundle = [copy("legacy/rancher", folder.path())?];
    let clean = doctor(&bundle)?;
    for file in fs::read_dir(bundle[0].join("networking"))?.flatten() {
        let text = format!("\u{feff}{}", fs::read_to_string(file.path())?.replace('\n', "\r\n"));
        fs::write(file.path(), Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)))?;
    }
    assert_eq!(doctor(&bundle)?, clean);
    Ok(())
}

#[test]
fn rules_that_the_bundle_is_known_to_lack_leave_a_packet_open() -> Result<()> {
    let to_ssh = TO_KUBELET.replace("10250", "22");
    type Edit = fn(String) -> String;
    let edits: [(Edit, &str); 2] = [
        (
            |text| text + "# Warning: iptables-legacy tables present, use iptables-legacy-save to see them\n",
            "legacy",
        ),
        (|text| text[..text.len() / 2].to_owned(), "nft"),
    ];
    for (edit, backend) in edits {
        let folder = tempfile::tempdir()?;
        let bundle = [copy("nft/rancher", folder.path())?];
        assert_eq!(run(&to_ssh, &bundle)?.status.code(), Some(0));
        let file = bundle[0].join("networking/iptablessave");
        fs::write(&file, edit(fs::read_to_string(&file)?))?;
        assert_eq!(run(&to_ssh, &bundle)?.status.code(), Some(3));
        let checkup = doctor(&bundle)?;
        assert!(missing(&checkup).contains(&format!("iptables-{backend}-save").as_str()), "{checkup:#}");
        assert_eq!(status(&checkup, "firewall"), "failed");
    }
    Ok(())
}

#[test]
fn where_iptables_does_not_name_its_backend_an_old_nft_tells() -> Result<()> {
    let objects = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/explain/dumps/calico.yaml");
    for (backend, is_other_tool, expected) in
        [("legacy", false, "iptables-legacy"), ("nft", false, "iptables-nft"), ("nft", true, "nftables")]
    {
        let folder = tempfile::tempdir()?;
        let bundle = copy(&format!("{backend}/rancher"), folder.path())?;
        for file in fs::read_dir(bundle.join("networking"))?.flatten() {
            let is_empty = is_other_tool && file.file_name().to_string_lossy().starts_with("iptables");
            let text =
                fs::read_to_string(file.path())?.replace("xt match set", "# match-set cali40s:shop src");
            let old = text.split_inclusive('\n').filter(|line| !line.starts_with("# ") && !is_empty);
            fs::write(file.path(), old.collect::<String>())?;
        }
        let answer = run(TO_POD, &[&bundle, Path::new("--objects"), &objects])?.json()?;
        assert_eq!(
            (text(&answer["result"]), text(&answer["rule"]["backend"])),
            ("drop", expected),
            "{answer:#}"
        );
    }
    Ok(())
}

#[test]
fn kubectls_tables_name_the_addresses() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let bundle = [copy("nft/rancher", folder.path())?];
    fs::create_dir_all(bundle[0].join("rke2/kubectl"))?;
    let pods = "NAMESPACE NAME READY STATUS RESTARTS AGE IP NODE\nshop web-1 1/1 Running 2 (3h ago) 9d 10.42.0.7 node-1\n\
                shop job-1 0/1 Completed 0 9d 10.42.0.7 node-1\n";
    fs::write(bundle[0].join("rke2/kubectl/pods"), pods)?;
    let answer = run(&TO_POD.replace("json", "text"), &bundle)?;
    assert!(answer.stdout.contains("pod shop/web-1 (10.42.0.7:80)"), "{answer:?}");
    Ok(())
}

#[test]
fn a_kubelets_certificate_is_judged_at_the_time_of_the_bundle() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let bundle = copy("nft/rancher", folder.path())?;
    fs::create_dir_all(bundle.join("rke2/certs/agent"))?;
    let script = "openssl req -x509 -newkey ed25519 -nodes -keyout /dev/null -days 2 -subj /CN=node-1 \
                  -addext subjectAltName=DNS:node-1,IP:172.31.1.58 | openssl x509 -text -noout";
    let printed = Command::new("sh").args(["-c", script]).output()?;
    if !printed.status.success() {
        podpath_tests::skip("openssl");
        return Ok(());
    }
    fs::write(bundle.join("rke2/certs/agent/serving-kubelet.crt"), printed.stdout)?;
    let mut bundle = bundle;
    for (hours, expected) in [(24, "passed"), (72, "failed")] {
        let time = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(hours);
        let renamed = folder.path().join(format!("node-1-{}", time.strftime("%Y-%m-%d_%H_%M_%S")));
        fs::rename(std::mem::replace(&mut bundle, renamed.clone()), renamed)?;
        let checkup = doctor(&[&bundle])?;
        assert_eq!((status(&checkup, "names"), status(&checkup, "certificates")), ("passed", expected));
    }
    Ok(())
}

#[test]
fn two_machines_with_one_address_stay_two_nodes() -> Result<()> {
    let folders = [tempfile::tempdir()?, tempfile::tempdir()?];
    let [first, second] = [copy("nft/rancher", folders[0].path())?, copy("nft/rancher", folders[1].path())?];
    let twice = run("doctor -o json", &[&first, &second])?;
    assert!(twice.stderr.contains("are of one node") && twice.json()?["node"] == "node-1", "{twice:?}");
    fs::create_dir(second.join("systeminfo"))?;
    fs::write(second.join("systeminfo/hostname"), "node-2\n")?;
    assert_eq!(list(&doctor(&[&first, &second])?["nodes"]).len(), 2);
    Ok(())
}

#[test]
fn what_cannot_be_used_is_refused_with_the_reason() -> Result<()> {
    let folder = tempfile::tempdir()?;
    assert_refused(&run("doctor", &[folder.path()])?, &["*.podpath", "sosreport"]);
    let bundle = [copy("nft/rancher", folder.path())?];
    assert_refused(&run(&TO_POD.replace("explain", "explain --node other"), &bundle)?, &["other", "node-1"]);
    let file = bundle[0].join("networking/ipaddrshow");
    fs::write(&file, fs::read_to_string(&file)?.replace("172.31.1.58", "172.gladly.heron.brave"))?;
    assert_refused(&run("doctor", &bundle)?, &["replaced by words", "-o"]);
    Ok(())
}
