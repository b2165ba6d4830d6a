//! A Debian release's programs, run in one of the lab's namespaces. They see no file of this machine, and what they
//! write goes to a folder of their own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use podpath_lab::{Netns, long_timeout};
use tempfile::TempDir;

/// Runs in a new mount namespace, so its mounts end with the program.
const ENTER: &str = r#"set -e
release=$1 root=$2; shift 2
for folder in usr bin sbin lib lib64; do
    if [ -d "$release/$folder" ]; then mount --bind -o ro "$release/$folder" "$root/$folder"; fi
done
for device in null urandom; do mount --bind "/dev/$device" "$root/dev/$device"; done
mount -t proc -o ro proc "$root/proc"
exec chroot "$root" "$@""#;

const FOLDERS: [&str; 11] =
    ["usr", "bin", "sbin", "lib", "lib64", "proc", "dev", "tmp", "run/dbus", "var/log", "var/cache"];

pub struct System {
    netns: Netns,
    release: PathBuf,
    daemons: Vec<Child>,
    root: TempDir,
}

impl System {
    pub fn new(release: &Path, netns: &Netns) -> Result<Self> {
        let root = TempDir::new()?;
        FOLDERS.iter().try_for_each(|folder| fs::create_dir_all(root.path().join(folder)))?;
        std::os::unix::fs::symlink("/run", root.path().join("var/run"))?;
        ensure!(Command::new("cp").arg("-a").arg(release.join("etc")).arg(root.path()).status()?.success());
        let system = Self { netns: netns.clone(), release: release.into(), daemons: Vec::new(), root };
        system.write("dev/null", "")?;
        system.write("dev/urandom", "")?;
        system.write("etc/passwd", "root:x:0:0::/:/bin/sh\n")?;
        system.write("etc/group", "root:x:0:\n")?;
        for list in ["etc/protocols", "etc/services"] {
            system.write(list, &fs::read_to_string(Path::new("/").join(list))?)?;
        }
        Ok(system)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        Ok(fs::write(path, text)?)
    }

    /// Returns what it printed.
    pub fn run(&self, program: &str, arguments: &[impl AsRef<str>]) -> Result<String> {
        let arguments: Vec<&str> = arguments.iter().map(AsRef::as_ref).collect();
        let output = self.command(program).args(&arguments).output()?;
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        ensure!(output.status.success(), "`{program} {}` failed: {said}", arguments.join(" "));
        Ok(said)
    }

    /// Starts a program that runs until the system is dropped, and waits until it is ready.
    pub fn start(
        &mut self,
        program: &str,
        arguments: &[&str],
        is_ready: impl Fn(&Self) -> bool,
    ) -> Result<()> {
        let log = self.path(&format!("var/log/{program}.out"));
        let output = fs::File::create(&log)?;
        self.daemons
            .push(self.command(program).args(arguments).stdout(output.try_clone()?).stderr(output).spawn()?);
        let began = Instant::now();
        while !is_ready(self) {
            ensure!(
                began.elapsed() < 3 * long_timeout(),
                "{program} did not start: {}",
                fs::read_to_string(&log)?
            );
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(())
    }

    fn command(&self, program: &str) -> Command {
        let mut command = self.netns.command("unshare");
        command.env_clear().stdin(Stdio::null());
        command.envs([
            ("PATH", "/usr/sbin:/usr/bin:/sbin:/bin"),
            ("LANG", "C.UTF-8"),
            ("PYTHONPYCACHEPREFIX", "/var/cache"),
        ]);
        command.args(["--mount", "--propagation", "private", "sh", "-c", ENTER, "sh"]);
        command.arg(&self.release).arg(self.root.path()).arg(program);
        command
    }
}

impl Drop for System {
    fn drop(&mut self) {
        for daemon in &mut self.daemons {
            daemon.kill().and_then(|()| daemon.wait()).ok();
        }
    }
}
