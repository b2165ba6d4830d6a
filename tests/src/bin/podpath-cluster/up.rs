//! Starts the nodes, waits until the cluster works, and runs the user's command on the network between them.

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigHandler, Signal, signal};
use podpath_lab::{FABRIC, Family, Lab, Netns, Node};
use serde_json::Value;

use crate::cgroups::Cgroup;
use crate::{SERVER, STATE, credentials, felix, images, objects};

const STARTUP_TIMEOUT: Duration = Duration::from_secs(240);
const WELCOME: &str = "\
The cluster is up, and ends with this shell. Its CIS policies keep the API server from metrics-server.
  kubectl podpath check metrics    finds that
  on NODE COMMAND...               runs a command as root on server-1, agent-1 or agent-2
  on NODE service stop kubelet     or start, and likewise kube-apiserver
  ssh NODE                         logs in as a user who may sudo
  on NODE ctr -n k8s.io images import /run/cluster/podpath.oci.tar    for --image
The logs are in /run/cluster/logs.";

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct Args {
    /// The prefix whose bin/ has etcd and Kubernetes
    #[arg(long)]
    kubernetes: PathBuf,
    /// The nodes' root file system, which stays as it is
    #[arg(long)]
    root: PathBuf,
    /// A static podpath
    #[arg(long)]
    podpath: PathBuf,
    /// Its agent, under the name that podpath looks for
    #[arg(long)]
    agent: PathBuf,
    /// Its image, as a release has it
    #[arg(long)]
    image: PathBuf,
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    catch_signals()?;
    make_state(args)?;
    let lab = Lab::up(crate::model())?;
    felix::forget(&lab)?;
    credentials::write(&lab.cluster)?;
    images::write(&args.root)?;
    let _nodes = lab.cluster.nodes.iter().map(|node| boot(args, &lab, node)).collect::<Result<Vec<_>>>()?;
    populate(&lab).inspect_err(|_| show_logs())?;

    let shell = [env::var_os("SHELL").unwrap_or_else(|| "sh".into())];
    let (program, arguments) = args.command.split_first().unwrap_or_else(|| {
        eprintln!("{WELCOME}");
        (&shell[0], &[])
    });
    let mut command = beside(lab.at(FABRIC)?, program);
    let status = command.args(arguments).status().with_context(|| format!("cannot start {program:?}"))?;
    Ok(ExitCode::from(status.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(1)))
}

/// Namespaces go with the process however it ends, but cgroups have to be removed.
fn catch_signals() -> Result<()> {
    extern "C" fn note(_: libc::c_int) {
        INTERRUPTED.store(true, Ordering::Relaxed);
    }
    for caught in [Signal::SIGINT, Signal::SIGHUP, Signal::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { signal(caught, SigHandler::Handler(note)) }?;
    }
    Ok(())
}

/// Must come before the first thread.
fn make_state(args: &Args) -> Result<()> {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace; run as root")?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
    mount(Some("tmpfs"), "/run", Some("tmpfs"), MsFlags::empty(), Some("mode=755,size=1g"))?;
    for folder in ["bin", "images", "logs"] {
        fs::create_dir_all(Path::new(STATE).join(folder))?;
    }
    let bin = Path::new(STATE).join("bin");
    fs::copy("/proc/self/exe", format!("{STATE}/cni"))?;
    fs::copy(&args.podpath, bin.join("podpath")).context("cannot copy podpath")?;
    let agent = bin.join(args.agent.file_name().context("--agent names no file")?);
    fs::copy(&args.agent, agent).context("cannot copy podpath's agent")?;
    fs::copy(&args.image, format!("{STATE}/podpath.oci.tar")).context("cannot copy podpath's image")?;
    symlink("podpath", bin.join("kubectl-podpath"))?;
    symlink(args.kubernetes.join("bin/kubectl"), bin.join("kubectl"))?;
    let on = format!(
        "read -r pid < {STATE}/\"$1\".pid && shift && exec nsenter -t \"$pid\" -m -u -i -n -p -- \"$@\""
    );
    let ssh = format!("PATH=${{PATH#*{STATE}/bin:}} exec ssh -F {STATE}/ssh_config \"$@\"");
    for (name, script) in [("on", on), ("ssh", ssh)] {
        fs::write(bin.join(name), format!("#!/bin/sh\n{script}\n"))?;
        fs::set_permissions(bin.join(name), fs::Permissions::from_mode(0o755))?;
    }
    let files = [
        ("boot.sh", include_str!("boot.sh")),
        ("init.sh", include_str!("init.sh")),
        ("Corefile", objects::COREFILE),
    ];
    for (name, script) in files {
        fs::write(Path::new(STATE).join(name), script)?;
    }
    Ok(())
}

/// A command on the network between the nodes, with the administrator's kubeconfig.
fn beside(fabric: &Netns, program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = fabric.command(program);
    for proxy in ["http_proxy", "https_proxy", "all_proxy"] {
        command.env_remove(proxy).env_remove(proxy.to_uppercase());
    }
    command.env("PATH", format!("{STATE}/bin:{}", env::var("PATH").unwrap_or_default()));
    command.env("KUBECONFIG", format!("{STATE}/admin.yaml")).env("KUBECACHEDIR", format!("{STATE}/cache"));
    command
}

pub fn kubectl(fabric: &Netns) -> Command {
    beside(fabric, "kubectl")
}

/// A running node. Its PID namespace ends with it, and so all that it started.
struct Machine {
    unshare: Child,
    _cgroup: Cgroup,
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.unshare.kill().ok();
        self.unshare.wait().ok();
    }
}

fn boot(args: &Args, lab: &Lab, node: &Node) -> Result<Machine> {
    let cgroup = Cgroup::new(&node.name)?;
    let log = fs::File::create(format!("{STATE}/logs/{}.boot", node.name))?;
    let enter = format!(
        "for folder; do echo $$ > \"$folder/cgroup.procs\"; done
         exec unshare --mount --uts --ipc --pid --cgroup --fork --kill-child sh -e {STATE}/boot.sh"
    );
    let mut command = lab.at(&node.name)?.command("sh");
    command.args(["-ec", &enter, "sh"]).args(&cgroup.folders).env_clear().process_group(0);
    command
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .env("ROOT", &args.root)
        .env("KUBERNETES", &args.kubernetes);
    command.env("NODE", &node.name).env("ADDRESS", node.ip(Family::V4).to_string()).env("SERVER", SERVER);
    command.env("CONTROLLERS", cgroup.controllers.join(" "));
    let unshare = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?;
    Ok(Machine { unshare, _cgroup: cgroup })
}

fn populate(lab: &Lab) -> Result<()> {
    let fabric = lab.at(FABRIC)?;
    let ask = |line: &str| output(kubectl(fabric).args(line.split(' ')), "");
    let apply = |objects: Value| {
        let objects = objects.to_string().replace(r#","spec":null"#, "");
        output(
            kubectl(fabric).args([
                "apply",
                "--server-side",
                "--force-conflicts",
                "--validate=false",
                "-f",
                "-",
            ]),
            &objects,
        )
    };
    wait("the API server", || ask("get --raw /readyz"))?;
    wait("the first objects", || apply(objects::foundations()).and(apply(objects::nodes(&lab.cluster))))?;
    let nodes =
        lab.cluster.nodes.iter().map(|node| lab.at(&node.name).cloned()).collect::<Result<Vec<_>>>()?;
    // Felix keeps its jumps ahead of kube-proxy's. The lab inserts them only once, and so must come second.
    let proxied = |node: &Netns| node.run("iptables-nft -t nat -S KUBE-SVC-NPX46M4PTMTKRN6Y").map(drop);
    wait("kube-proxy", || nodes.iter().try_for_each(proxied))?;
    felix::start(fabric, nodes);
    wait("the nodes", || ask("wait --for=condition=Ready --timeout=5s nodes --all"))?;
    apply(objects::workloads())?;
    wait("the pods", || ask("wait --for=condition=Ready --timeout=5s pods --all --all-namespaces"))?;
    wait("DNS", || ask("-n shop exec web-1 -- timeout 2 wget -qO- http://web.shop/"))?;
    wait("the nodes' lists of images", || {
        let images = ask("get nodes -o jsonpath={.items[*].status.images[*].names}")?;
        ensure!(
            images.matches("lab.test/busybox:1").count() == lab.cluster.nodes.len(),
            "they have {images}"
        );
        Ok(())
    })
}

fn output(command: &mut Command, input: &str) -> Result<String> {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().context("no pipe")?.write_all(input.as_bytes())?;
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn wait<T>(what: &str, attempt: impl Fn() -> Result<T>) -> Result<()> {
    let started = Instant::now();
    while let Err(error) = attempt() {
        let failed = |log: fs::DirEntry| log.path().extension().is_some_and(|it| it == "failed");
        ensure!(!fs::read_dir(format!("{STATE}/logs"))?.flatten().any(failed), "a node did not boot");
        ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
        if started.elapsed() > STARTUP_TIMEOUT {
            bail!("timed out after {} s waiting for {what}: {error:#}", STARTUP_TIMEOUT.as_secs());
        }
        thread::sleep(Duration::from_millis(500));
    }
    eprintln!("podpath-cluster: waited {} s for {what}", started.elapsed().as_secs());
    Ok(())
}

/// The logs go with the cluster, so a failure shows the end of each.
fn show_logs() {
    for log in fs::read_dir(format!("{STATE}/logs")).into_iter().flatten().flatten() {
        let text = fs::read_to_string(log.path()).unwrap_or_default();
        let last: Vec<_> = text.lines().rev().take(6).collect();
        last.iter().rev().for_each(|line| eprintln!("{}: {line:.300}", log.file_name().display()));
    }
}
