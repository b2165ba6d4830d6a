//! Fetches a real cluster's programs, and starts `podpath-cluster` (tests/src/bin) with them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::Result;

use crate::architecture::Architecture;
use crate::build::{self, Profile};
use crate::debian::Release;
use crate::dist;
use crate::install::{self, Package};
use crate::process::{Run, as_root, exit_code, search_path};

const KUBERNETES: &[&str] =
    &["kubernetes-server=1.34", "kubernetes-client=1.34", "etcd", "coredns", "traefik"];
/// The nodes' root file system. Installed on the machine itself, containerd and sshd would start there.
const NODE_PACKAGES: &str = "busybox-static containerd coreutils dash iproute2 ipset iptables libpam-modules \
                             mount nftables openssh-server runc sudo util-linux conntrack \
                             containernetworking-plugins";
const TOOLS: &[Package] = &[
    Package::named("openssl"),
    Package::named("curl"),
    Package::new("/usr/bin/jsonschema", "python3-jsonschema", "python3-jsonschema"),
    Package::new("strip", "binutils", "binutils"),
    Package::new("ssh", "openssh-client", "openssh-clients"),
    Package::new("unshare", "util-linux", "util-linux"),
];

#[derive(clap::Args)]
pub struct Args {
    /// Run the tests of `podpath check` there; COMMAND then selects among them
    #[arg(long)]
    test: bool,
    /// What to run beside the cluster, which ends with it [default: a shell]
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut command = args.command;
    if args.test {
        command.splice(..0, [build::test("cluster")?.into(), "--test-threads=1".into()]);
    }
    beside(&build::podpath(Profile::Dev)?, &command)
}

/// Starts a cluster, and runs the command on the network between its nodes, with that podpath and its agent in its PATH.
pub fn beside(built: &Path, command: &[OsString]) -> Result<ExitCode> {
    install::system(&[install::LAB, TOOLS].concat())?;
    let kubernetes = install::conda("kubernetes", KUBERNETES)?;
    let root = install::cached("cluster-node", NODE_PACKAGES, |root| {
        let packages: Vec<_> = NODE_PACKAGES.split_whitespace().collect();
        Release::open("bookworm", Architecture::HOST)?.unpack_with_dependencies(&packages, root)
    })?;
    let files = tempfile::tempdir()?;
    let [podpath, image, cluster] = ["podpath", "image.tar", "cluster"].map(|name| files.path().join(name));
    // These are sent to every node, and most of an unoptimised program is its symbols.
    Command::new("strip").arg(built).arg("-o").arg(&podpath).run()?;
    Command::new("strip").arg(static_cluster()?).arg("-o").arg(&cluster).run()?;
    let agent = files.path().join(Architecture::HOST.agent());
    Command::new("strip").arg(build::host_agent(built)?).arg("-o").arg(&agent).run()?;
    fs::write(&image, dist::image_of(&podpath)?)?;

    let mut up = as_root("env")?;
    let path = search_path().into_iter().chain([install::promtool()?]);
    up.arg(format!("PATH={}", env::join_paths(path)?.display()));
    up.arg(cluster).arg("up").arg("--kubernetes").arg(kubernetes).arg("--root").arg(root);
    up.arg("--podpath").arg(podpath).arg("--agent").arg(agent).arg("--image").arg(image).arg("--");
    Ok(exit_code(up.args(command).current_dir(build::root()).finish()?))
}

/// It also runs on the nodes as their CNI plugin, and in their pods as the servers.
fn static_cluster() -> Result<PathBuf> {
    let mut cargo = build::cargo();
    cargo.args(["rustc", "--package", "podpath-tests", "--bin", "podpath-cluster"]);
    build::executable(cargo, "podpath-cluster", &["--", "-C", "target-feature=+crt-static"])
}
