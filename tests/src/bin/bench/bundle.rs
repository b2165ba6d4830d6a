//! `podpath doctor` on a Rancher bundle of 500 MB, which is mostly logs, from a node with 10,000 Services.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use podpath_lab::{Backend, Scratch};
use podpath_tests::collectors::Collector;
use podpath_tests::pair::Pair;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use crate::big_rules::iptables_services;
use crate::report::run;
use crate::table::{Sample, Table};

const LOGS: usize = 50;
const LOG_BYTES: usize = 10_000_000;
const RUNS: usize = 3;

pub fn measure(table: &mut Table) -> Result<()> {
    let (scratch, pair) = (Scratch::new()?, Pair::up()?);
    let node = pair.lab.at("b")?;
    node.feed("iptables-legacy-restore", &["--noflush"], &format!("*nat\n:KUBE-MARK-MASQ - [0:0]\n:KUBE-SERVICES - [0:0]\n{}-A PREROUTING -j KUBE-SERVICES\nCOMMIT\n", iptables_services(0..10_000)?))?;
    node.run("iptables-legacy -I INPUT -p tcp --dport 10250 -j DROP")?;
    let bundle = Collector::Rancher.collect(&pair.lab, "b", Backend::Legacy, scratch.path())?;
    write_logs(&bundle.join("journald"))?;
    for (name, compressor) in [("bundle.tar.gz", "gzip"), ("bundle.txz", "xz -1 -T0")] {
        let archive = scratch.path().join(name);
        let mut tar = Command::new("tar");
        tar.args(["-I", compressor, "-cf"]).arg(&archive).arg("-C").arg(&bundle).arg(".");
        ensure!(tar.status()?.success(), "tar could not pack {name}");
        let (mut seconds, mut peak) = (Sample::default(), 0.0_f64);
        for _ in 0..RUNS {
            let (took, mib) = run("doctor", &[archive.display().to_string()])?;
            seconds.0.push(took);
            peak = peak.max(mib);
        }
        table.goal(
            &format!(
                "`doctor` on 500 MB of logs and 100,000 rules, in {:.0} MB of {name}",
                archive.metadata()?.len() as f64 / 1e6
            ),
            format_args!("{}, {peak:.0} MiB", seconds.show(1, " s")),
            "under 10 s and 200 MiB",
            seconds.median() < 10.0 && peak < 200.0,
        );
    }
    Ok(())
}

fn write_logs(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let mut rng = StdRng::seed_from_u64(1);
    for number in 0..LOGS {
        let (mut file, mut written) =
            (BufWriter::new(File::create(folder.join(format!("unit-{number}")))?), 0);
        while written < LOG_BYTES {
            let (time, pod, id) =
                (rng.random_range(0..1_000_000), rng.random_range(0..250), rng.random::<u64>());
            let line = format!(
                "I0131 08:15:00.{time:06} 1412 reconciler.go:245] \"Volume is attached\" pod=\"shop/web-{pod}\" uid=\"{id:x}\"\n"
            );
            file.write_all(line.as_bytes())?;
            written += line.len();
        }
        file.flush()?;
    }
    Ok(())
}
