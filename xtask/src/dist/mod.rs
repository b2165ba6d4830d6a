//! Writes a release to dist/: each processor's static binary, and each package that carries it.

mod archive;
mod image;
mod install_test;
mod krew;
mod rpm;
mod sbom;

use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result};

use self::archive::{Entry, sha256};
use crate::architecture::Architecture;
use crate::build::{self, Profile};
use crate::process::{Run, which};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LICENSE: &str = env!("CARGO_PKG_LICENSE");
const SUMMARY: &str = "Find where a packet died, why, and what to change";
const DESCRIPTION: [&str; 3] = [
    "podpath follows packets across Kubernetes nodes with eBPF, through tunnels",
    "and NAT. It names the node, rule and NetworkPolicy that dropped them, and",
    "writes the fix. It changes nothing on the nodes that it traces.",
];

#[derive(clap::Args)]
pub struct Args {
    /// Where the tarballs will be published, for the krew manifest
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
    /// The name that the image gets when it is imported
    #[arg(long, value_name = "NAME:TAG", default_value_t = format!("localhost/podpath:{VERSION}"))]
    image: String,
    /// Build only for this machine's processor. Otherwise an amd64 machine with Debian also builds for arm64
    #[arg(long)]
    native: bool,
    /// Then install podpath in each way, outside the checkout, and run the metrics-server scenario with each
    #[arg(long)]
    test: bool,
}

/// The files of a release that are for one processor.
struct Packages {
    architecture: Architecture,
    binary: Entry,
    tarball: Entry,
    image: Entry,
    rpm: Entry,
    sbom: Entry,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let podpath = build::podpath(Profile::Release)?;
    let documents = documents(&podpath)?;
    let mut packages = vec![Packages::build(Architecture::HOST, &podpath, &documents, &args.image)?];
    if !args.native && can_add_arm64() {
        let podpath = build::podpath_for(Architecture::Arm64, Profile::Release)?;
        packages.push(Packages::build(Architecture::Arm64, &podpath, &documents, &args.image)?);
    }
    let tarballs = packages.iter().map(|it| (it.architecture, &it.tarball));
    let krew = Entry::file("podpath.krew.yaml", krew::manifest(tarballs, args.base_url.as_deref()));
    let release: Vec<_> = packages.iter().flat_map(Packages::files).chain([&krew]).collect();
    let sums: String =
        release.iter().map(|file| format!("{}  {}\n", sha256(&file.bytes), file.path)).collect();

    let dist = build::root().join("dist");
    if dist.exists() {
        fs::remove_dir_all(&dist).context("cannot clear dist/")?;
    }
    for file in release.into_iter().chain([&Entry::file("SHA256SUMS", sums)]) {
        file.write(&dist)?;
        println!("dist/{}", file.path);
    }
    if args.test {
        install_test::run(&dist, &packages)?;
    }
    Ok(ExitCode::SUCCESS)
}

impl Packages {
    fn build(architecture: Architecture, podpath: &Path, documents: &[Entry], image: &str) -> Result<Self> {
        let binary = Entry::program("podpath", fs::read(podpath)?);
        let crates = sbom::Crates::read(architecture)?;
        let sbom = Entry::file("sbom.cdx.json", crates.cyclonedx(&binary)?);
        let licences = Entry::file("THIRD-PARTY-LICENSES", crates.licences()?);
        let files = [&[binary.clone(), sbom.clone(), licences], documents].concat();

        let stem = stem(architecture);
        // The plain names in dist/ are for the binary that runs on this machine.
        let suffix = if architecture == Architecture::HOST {
            String::new()
        } else {
            format!("-{}", architecture.name())
        };
        Ok(Self {
            architecture,
            binary: Entry { path: format!("podpath{suffix}"), ..binary },
            tarball: Entry::file(format!("{stem}.tar.gz"), archive::gzip(&archive::tar(&stem, &files)?)?),
            image: Entry::file(format!("{stem}.oci.tar"), image::build(&files, image, architecture)?),
            rpm: rpm::build(&files, architecture)?,
            sbom: Entry { path: format!("sbom{suffix}.cdx.json"), ..sbom },
        })
    }

    fn files(&self) -> [&Entry; 5] {
        [&self.binary, &self.tarball, &self.image, &self.rpm, &self.sbom]
    }
}

/// The name of the tarball, of the folder in it, and of the image's file.
fn stem(architecture: Architecture) -> String {
    format!("podpath-{VERSION}-linux-{}", architecture.name())
}

/// Whether a release from this machine can hold a cross-compiled arm64 binary. If amd64 cannot add it, this says why.
fn can_add_arm64() -> bool {
    let reason = match Architecture::HOST {
        Architecture::Arm64 => return false,
        Architecture::Amd64 if env::var_os("PODPATH_BIN").is_some() => "PODPATH_BIN names only one binary",
        Architecture::Amd64 if which("apt-get").is_none() => "its cross-compiler comes from Debian",
        Architecture::Amd64 => return true,
    };
    eprintln!("xtask: this release has no arm64 files, because {reason}");
    false
}

/// The release's image with this program in it, under its usual name.
pub fn image_of(podpath: &Path) -> Result<Vec<u8>> {
    let files = [Entry::program("podpath", fs::read(podpath)?)];
    image::build(&files, &format!("localhost/podpath:{VERSION}"), Architecture::HOST)
}

/// The files that are the same for every processor. Completions and the man page are as the binary itself writes them,
/// at their places under /usr.
fn documents(podpath: &Path) -> Result<Vec<Entry>> {
    let mut files = Vec::new();
    for name in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
        let text = fs::read(build::root().join(name)).with_context(|| format!("cannot read {name}"))?;
        files.push(Entry::file(name, text));
    }
    for (shell, path) in [
        ("bash", "share/bash-completion/completions/podpath"),
        ("zsh", "share/zsh/site-functions/_podpath"),
        ("fish", "share/fish/vendor_completions.d/podpath.fish"),
    ] {
        files.push(Entry::file(path, Command::new(podpath).args(["completions", shell]).read()? + "\n"));
    }
    files.push(Entry::file("share/man/man1/podpath.1", Command::new(podpath).arg("man").read()? + "\n"));
    Ok(files)
}
