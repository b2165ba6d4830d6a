//! What a program finds around it: a hostname, files, or a container's root. Each start gets mount and UTS
//! namespaces of its own, so the machine sees none of it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use anyhow::{Result, ensure};
use podpath_lab::{Netns, Podpath};

/// What kube-proxy's and calico-node's images bring.
pub const RULE_TOOLS: [&str; 4] = ["xtables-nft-multi", "xtables-legacy-multi", "ipset", "nft"];

/// A root with the machine's libraries and kernel file systems, and no program but a shell.
const IMAGE: &str = r#"
    root=/run/root
    mkdir -p $root/bin $root/usr/sbin $root/run $root/tmp $root/etc
    for folder in /lib /lib64 /usr/lib /usr/lib64 /proc /sys /dev; do
        if [ -d $folder ]; then mkdir -p $root$folder; mount -n --rbind $folder $root$folder; fi
    done
    for file in /etc/protocols /etc/ld.so.cache; do
        if [ -e $file ]; then cp $file $root$file; fi
    done
    cp /bin/sh $root/bin/sh"#;

#[derive(Clone)]
pub struct Surroundings {
    /// Shell commands, in which `$root` is the root to come.
    setup: String,
    is_container: bool,
    /// `setpriv`'s options.
    rights: Option<String>,
}

impl Surroundings {
    /// The machine's own files, but for an empty /run.
    pub fn host() -> Self {
        let setup =
            "umask 022; PATH=$PATH:/usr/sbin:/sbin; root=; mount -n -t tmpfs -o mode=755 run /run".into();
        Self { setup, is_container: false, rights: None }
    }

    pub fn container() -> Self {
        Self { is_container: true, ..Self::host() }.after(IMAGE)
    }

    pub fn after(self, commands: &str) -> Self {
        Self { setup: format!("{}\n{commands}", self.setup), ..self }
    }

    pub fn hostname(self, name: &str) -> Self {
        self.after(&format!("printf %s {} >/proc/sys/kernel/hostname", quoted(name)))
    }

    /// Copies programs of the machine into a container.
    pub fn programs(self, names: &[&str]) -> Self {
        assert!(self.is_container);
        names
            .iter()
            .fold(self, |own, name| own.after(&format!("cp \"$(command -v {name})\" $root/usr/sbin/")))
    }

    /// Puts a file into a container.
    pub fn file(self, path: &str, text: &str) -> Self {
        assert!(self.is_container);
        self.after(&format!("mkdir -p \"$(dirname $root{path})\"; printf %s {} >$root{path}", quoted(text)))
    }

    /// Shows this text in place of a file that exists.
    pub fn covering(self, path: &str, text: &str) -> Self {
        self.after(&format!(
            "cover=$(mktemp -p /run); printf %s {} >$cover; mount -n --bind $cover $root{path}",
            quoted(text)
        ))
    }

    /// Shows a folder as empty.
    pub fn emptying(self, folder: &str) -> Self {
        self.after(&format!("mount -n -t tmpfs empty $root{folder}"))
    }

    /// As `kubectl debug node` mounts it.
    pub fn host_root(self) -> Self {
        assert!(self.is_container);
        self.after("mkdir $root/host; mount -n --rbind / $root/host")
    }

    /// Root, with only these capabilities, named as in `net_admin`.
    pub fn capabilities(self, names: &[&str]) -> Self {
        let kept: String = names.iter().map(|name| format!(",+{name}")).collect();
        Self { rights: Some(format!("--inh-caps -all --bounding-set -all{kept}")), ..self }
    }

    pub fn unprivileged(self) -> Self {
        Self { rights: Some("--reuid 65534 --regid 65534 --clear-groups".into()), ..self }
    }

    pub fn podpath(&self) -> Podpath {
        // The checkout may be where neither a container nor another user can see it.
        let bound =
            self.clone().after(": >$root/run/podpath; mount -n --bind \"$1\" $root/run/podpath; shift");
        Podpath::new(crate::podpath()).through("unshare", &bound.launcher("/run/podpath"))
    }

    /// Starts a process with this name and these arguments, which does nothing.
    pub fn resident(&self, netns: &Netns, name: &str, args: &[&str]) -> Result<Resident> {
        let named = self.clone().after(&format!("cp /bin/sh $root/run/{name}"));
        let mut command = netns.command("unshare");
        command.args(named.launcher(&format!("/run/{name} -c 'echo ready; read line' {name}"))).args(args);
        let mut resident = Resident(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?);
        let said = resident.0.stdout.take().and_then(|out| BufReader::new(out).lines().next()).transpose()?;
        ensure!(said.as_deref() == Some("ready"), "{name} did not start");
        Ok(resident)
    }

    /// `unshare`'s arguments.
    fn launcher(&self, program: &str) -> [String; 6] {
        let (mut setup, mut start) = (self.setup.clone(), String::from("exec"));
        if self.is_container {
            start += " chroot $root";
        }
        if let Some(rights) = &self.rights {
            setup += "\ncp \"$(command -v setpriv)\" $root/run/setpriv";
            start += &format!(" /run/setpriv --pdeathsig keep {rights}");
        }
        let script = format!("{setup}\n{start} {program} \"$@\"");
        ["--mount", "--uts", "sh", "-ec", &script, "sh"].map(String::from)
    }
}

/// It ends when it is dropped.
pub struct Resident(Child);

impl Resident {
    /// A path of its root, as this process can reach it.
    pub fn path(&self, inside: &str) -> String {
        format!("/proc/{}/root{inside}", self.0.id())
    }
}

impl Drop for Resident {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

fn quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
