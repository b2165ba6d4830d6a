//! Runs the Windows build under Wine, on the tests' own files and with no network, and holds it to Linux's output.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::architecture::Architecture;
use crate::build;
use crate::debian::Release;
use crate::install::{self, Package};
use crate::process::{Run, as_root, shell_line};

/// Debian 12's Wine 8.0 lacks bcryptprimitives.dll, which Rust's standard library imports.
const RELEASE: &str = "trixie";
const PACKAGES: [&str; 4] = ["base-files", "coreutils", "dash", "wine64"];

/// Wine gets its own release's root. All its processes end with the PID namespace.
const IN_ROOT: &str = r#"root=$1
mount -t proc proc "$root/proc"
mount --rbind /dev "$root/dev"
mount -t tmpfs tmpfs "$root/tmp"
mkdir "$root/tmp/tests" "$root/tmp/work"
mount --bind -o ro "$2" "$root/tmp/tests"
mount --bind "$3" "$root/tmp/work"
export LANG=C.UTF-8 WINEPREFIX=/tmp/prefix WINEDEBUG=-all WINEDLLOVERRIDES=mscoree,mshtml=
exec chroot "$root" sh -ec '
mkdir /tmp/prefix
/usr/lib/wine/wineserver64 --persistent
/usr/lib/wine/wine64 wineboot --init > /tmp/work/wineboot.log 2>&1
exec sh -f /tmp/work/cases.sh /tmp/tests /tmp/work/windows /usr/lib/wine/wine64 /tmp/work/podpath.exe'"#;

const GOLDEN: &str = "fixtures/golden";
const INCIDENT: &str = "fixtures/golden/canal-incident";
const DUMPS: &str = "tests/explain/dumps";

/// Besides `report` on each golden recording. Each has its folder under tests/.
const AS_ON_LINUX: &[(&str, &str)] = &[
    (INCIDENT, "report *.podpath --objects objects.yaml"),
    (INCIDENT, "report *.podpath --objects objects.yaml -o html"),
    (INCIDENT, "report *.podpath --objects objects.yaml -o fix"),
    (INCIDENT, "report *.podpath --objects objects.yaml -o junit"),
    (INCIDENT, "report *.podpath --objects objects.yaml -o pcapng"),
    (INCIDENT, "inspect server-1.podpath"),
    (INCIDENT, "doctor *.podpath --objects objects.yaml"),
    (
        INCIDENT,
        "can-reach --objects objects.yaml --from pod/ops/tool --to svc/shop/db --to svc/kube-system/kube-dns",
    ),
    (INCIDENT, "can-reach --objects objects.yaml --from apiserver --to ns/kube-system -o json"),
    (DUMPS, "explain --ruleset host.nft --in eth0 --from 192.0.2.9 --to 192.0.2.1:10250"),
    (
        DUMPS,
        "explain --ruleset calico.iptables --ipsets calico.ipset --routes calico.routes --objects calico.yaml \
         --from 10.42.81.192 --to 10.42.252.200:10250",
    ),
    ("fixtures/bundles/nft", "doctor rancher network.txt"),
    ("fixtures/bundles/legacy", "explain --bundle sos --from 172.31.4.46 --to 172.31.1.58:10250"),
    (DUMPS, "check dns --dry-run --ssh node.invalid"),
];

/// What must end with exit code 2, and what it must say.
const REFUSED: &[(&str, &str)] = &[
    ("trace --port 53", "trace needs Linux"),
    ("verify", "verify needs Linux"),
    ("doctor", "doctor needs Linux"),
    ("check dns", r"Z:\tmp\work\podpath-agent-linux-amd64"),
];

pub fn compare(linux: &Path, windows: &Path) -> Result<()> {
    install::system(&[Package::new("unshare", "util-linux", "util-linux")])?;
    let root = install::cached("wine", &format!("{RELEASE} {}", PACKAGES.join(" ")), |root| {
        Release::open(RELEASE, Architecture::Amd64)?.unpack_with_dependencies(&PACKAGES, root)?;
        add_zlib(root)
    })?;
    let (tests, work) = (build::root().join("tests"), build::target().join("wine"));
    if work.exists() {
        fs::remove_dir_all(&work).with_context(|| format!("cannot clear {}", work.display()))?;
    }
    ["linux", "windows"].iter().try_for_each(|side| fs::create_dir_all(work.join(side)))?;
    fs::copy(windows, work.join("podpath.exe"))?;

    let mut cases = golden_reports(&tests)?;
    cases.extend(AS_ON_LINUX.iter().map(|&(folder, arguments)| (folder.to_owned(), arguments.to_owned())));
    let (compared, path) = (cases.len(), work.join("cases.sh"));
    fs::write(&path, script(&cases))?;
    Command::new("sh").env("LC_ALL", "C").args([&path, &tests, &work.join("linux"), linux]).run()?;

    cases.extend(REFUSED.iter().map(|&(arguments, _)| (DUMPS.to_owned(), arguments.to_owned())));
    fs::write(&path, script(&cases))?;
    let mut unshare = as_root("unshare")?;
    unshare.args(["--mount", "--net", "--pid", "--kill-child", "sh", "-ec", IN_ROOT, "sh"]);
    let status = unshare.args([&root, &tests, &work]).finish()?;
    ensure!(status.success(), "Wine did not start ({status}); see {}", work.join("wineboot.log").display());

    let read = |side: &str, number, part| fs::read(work.join(side).join(format!("{number}.{part}")));
    let mut failed = 0;
    for (number, (folder, arguments)) in cases.iter().enumerate() {
        let outputs = |side| ["code", "out", "err"].into_iter().map(move |part| read(side, number, part));
        let seen = outputs("windows").collect::<Result<Vec<_>, _>>()?;
        let is_error = seen[0] == b"2\n";
        let is_right = match number.checked_sub(compared) {
            Some(refusal) => is_error && String::from_utf8_lossy(&seen[2]).contains(REFUSED[refusal].1),
            // The same error on both would show nothing.
            None => !is_error && seen == outputs("linux").collect::<Result<Vec<_>, _>>()?,
        };
        if !is_right {
            eprintln!("xtask: case {number} failed, in tests/{folder}: podpath {arguments}");
            failed += 1;
        }
    }
    ensure!(failed == 0, "{failed} of {} cases failed; their output is in {}", cases.len(), work.display());
    println!(
        "Under Wine, {compared} commands printed what they do on Linux, and {} were refused.",
        REFUSED.len()
    );
    Ok(())
}

/// What libwine's own install script does. Without this library, Wine does not start.
fn add_zlib(root: &Path) -> Result<()> {
    let mut library = fs::read(root.join("usr/x86_64-w64-mingw32/lib/zlib1.dll"))?;
    let mark = library.get_mut(64..96).context("zlib1.dll is too short")?;
    mark.copy_from_slice(format!("{:\0<32}", "Wine builtin DLL").as_bytes());
    Ok(fs::write(root.join("usr/lib/x86_64-linux-gnu/wine/x86_64-windows/zlib1.dll"), library)?)
}

fn golden_reports(tests: &Path) -> Result<Vec<(String, String)>> {
    let mut cases = Vec::new();
    for entry in fs::read_dir(tests.join(GOLDEN))? {
        let entry = entry?;
        if entry.path().is_dir() {
            let objects =
                ["objects.yaml", "objects.json"].into_iter().find(|it| entry.path().join(it).exists());
            let objects = objects.map(|file| format!(" --objects {file}")).unwrap_or_default();
            let folder = format!("{GOLDEN}/{}", entry.file_name().display());
            cases.push((folder, format!("report *.podpath{objects} -o json")));
        }
    }
    cases.sort();
    Ok(cases)
}

/// Takes tests/, a folder for the output, and the words that start podpath. With `sh -f`, podpath gets the wildcards.
fn script(cases: &[(String, String)]) -> String {
    let line = |(number, (folder, arguments)): (usize, &(String, String))| {
        let (folder, to) = (shell_line([folder]), format!("\"$to\"/{number}"));
        format!("cd \"$tests\"/{folder} && \"$@\" {arguments} > {to}.out 2> {to}.err; echo $? > {to}.code\n")
    };
    "tests=$1 to=$2; shift 2\n".to_owned() + &cases.iter().enumerate().map(line).collect::<String>()
}
