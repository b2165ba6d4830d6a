//! The README's commands, typed into a shell on the founding incident's nodes. The cluster's tests run `check`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::Result;
use podpath_lab::scenarios::founding::{self, METRICS, PORT, SERVERS};
use podpath_lab::{Backend, Client, Cluster, Lab, Seen, Serve, Wiring};
use podpath_tests::collectors::Collector;
use podpath_tests::readme;

#[test]
fn the_readmes_commands_work_and_print_what_it_shows() -> Result<()> {
    let lab = Lab::up(founding::rke2(Cluster::new(Wiring::CALICO)))?;
    let _server = lab.serve(METRICS, Serve::Tcp, PORT)?;
    let (folder, bin) = (tempfile::tempdir()?, tempfile::tempdir()?);
    std::os::unix::fs::symlink(podpath_tests::podpath(), bin.path().join("podpath"))?;
    std::fs::copy(lab.write_objects()?, folder.path().join("cluster.yaml"))?;
    std::fs::write(folder.path().join("rules.txt"), lab.at(SERVERS[0])?.run("iptables-nft-save")?)?;
    let shell = |node: &str, line: &str| -> Result<_> {
        let mut shell = lab.at(node)?.command("unshare");
        shell.args(["--uts", "sh", "-c", &format!("echo {node} > /proc/sys/kernel/hostname && {line}")]);
        shell.env("PATH", format!("{}:{}", bin.path().display(), std::env::var("PATH")?));
        shell.current_dir(&folder).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(shell.spawn()?)
    };

    let bundle = Collector::Rancher.collect(&lab, SERVERS[0], Backend::Nft, bin.path())?;
    assert!(
        shell(SERVERS[0], &format!("tar -czf server-1.tar.gz -C {} .", bundle.display()))?.wait()?.success()
    );

    let mut printed = String::new();
    for line in readme::commands() {
        let codes: &[i32] = match line.split(' ').nth(1).unwrap() {
            "check" => continue,
            "trace" => {
                let mut traces = [shell(SERVERS[0], line)?, shell(SERVERS[1], line)?];
                for trace in &mut traces {
                    let mut said = BufReader::new(trace.stderr.as_mut().unwrap()).lines();
                    assert!(said.any(|line| line.unwrap().starts_with("podpath: tracing")));
                }
                let client = Client::tcp((lab.ip(METRICS)?, PORT)).awaiting(Seen::Timeout);
                assert_eq!(client.run(lab.at(SERVERS[1])?)?.seen, Seen::Timeout);
                let codes = traces.map(|trace| trace.wait_with_output().unwrap().status.code());
                assert_eq!(codes, [Some(1), Some(3)]);
                let capture = "podpath report server-1.podpath -o pcapng > server-1.pcap";
                shell(SERVERS[0], capture)?.wait()?;
                continue;
            }
            "report" if line.contains(".pcap") => &[3],
            "report" => &[1],
            "doctor" if line.contains(".tar.gz") => &[1],
            // It also judges the machine that the lab is on.
            "doctor" => &[0, 1, 3],
            _ => &[0],
        };
        let run = shell(SERVERS[0], line)?.wait_with_output()?;
        printed += &String::from_utf8_lossy(&run.stdout);
        assert!(codes.contains(&run.status.code().unwrap()), "{line}: {run:?}");
    }

    let sample = include_str!("../../../README.md").split("```text\n").nth(1).unwrap();
    // The client's port and the counts differ from run to run.
    let varies = |line: &str| ["SYN", "twice", "counter", "…"].iter().any(|word| line.contains(word));
    for line in sample.lines().take_while(|&line| line != "```").filter(|line| !varies(line)) {
        assert!(printed.contains(line), "the README has\n{line}\nand podpath prints\n{printed}");
    }
    assert!(std::fs::read_to_string(folder.path().join("report.html"))?.contains("default-network-policy"));
    Ok(())
}
