//! Writes a release to dist/: each processor's static binary and agent, and each package that carries them.

mod archive;
mod image;
mod install_test;
mod krew;
mod platform;
mod rpm;
mod sbom;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use self::archive::{Entry, sha256};
use self::platform::Platform;
use crate::architecture::Architecture;
use crate::build::{self, Profile};
use crate::cross;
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
    /// Also cross-compile for Windows, and write its zip file
    #[arg(long, conflicts_with = "native")]
    windows: bool,
    /// Also write a tarball for this podpath, which was built on a Mac from the same sources
    #[arg(long, value_name = "FILE", conflicts_with = "native")]
    macos: Vec<PathBuf>,
    /// Then install podpath in each way, outside the checkout, and run the metrics-server scenario with each
    #[arg(long)]
    test: bool,
}

/// The files of a release that are for Linux on one processor.
struct Packages {
    architecture: Architecture,
    binary: Entry,
    tarball: Entry,
    image: Entry,
    rpm: Entry,
    sbom: Entry,
}

/// What each archive has besides podpath. Every agent is in all, because a cluster's nodes may be of any processor.
struct Shared {
    agents: Vec<Entry>,
    documents: Vec<Entry>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut others = args.macos.iter().map(|path| macos_program(path)).collect::<Result<Vec<_>>>()?;
    let podpath = build::podpath(Profile::Release)?;
    let mut linux = vec![(Architecture::HOST, podpath.clone())];
    if !args.native && can_add_arm64() {
        linux.push((Architecture::Arm64, build::podpath_for(Architecture::Arm64, Profile::Release)?));
    }
    let shared = Shared { agents: agents(&linux)?, documents: documents(&podpath)? };
    ensure!(
        others.is_empty() && !args.windows || shared.agents.len() == Architecture::ALL.len(),
        "the archives for macOS and Windows need both agents; build them on Debian, amd64"
    );
    if args.windows {
        others.push((Platform::Windows, fs::read(cross::windows(Profile::Release)?)?));
    }
    let build = |(architecture, podpath): &(_, PathBuf)| {
        Packages::build(*architecture, podpath, &shared, &args.image)
    };
    let packages = linux.iter().map(build).collect::<Result<Vec<_>>>()?;
    let pack = |(platform, program)| Ok((platform, pack(platform, &contents(platform, program, &shared)?)?));
    let others = others.into_iter().map(pack).collect::<Result<Vec<_>>>()?;

    let archives = packages.iter().map(|it| (Platform::Linux(it.architecture), &it.tarball));
    let archives = archives.chain(others.iter().map(|(platform, archive)| (*platform, archive)));
    let krew = Entry::file("podpath.krew.yaml", krew::manifest(archives, args.base_url.as_deref()));
    let mut release: Vec<_> = packages.iter().flat_map(Packages::files).chain(&shared.agents).collect();
    release.extend(others.iter().map(|(_, archive)| archive).chain([&krew]));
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
    fn build(architecture: Architecture, podpath: &Path, shared: &Shared, image: &str) -> Result<Self> {
        let platform = Platform::Linux(architecture);
        let files = contents(platform, fs::read(podpath)?, shared)?;
        let [binary, sbom] = [files[0].clone(), files[1].clone()];
        // The plain names in dist/ are for the binary that runs on this machine.
        let suffix = if architecture == Architecture::HOST {
            String::new()
        } else {
            format!("-{}", architecture.name())
        };
        Ok(Self {
            architecture,
            binary: Entry { path: format!("podpath{suffix}"), ..binary },
            tarball: pack(platform, &files)?,
            image: Entry::file(
                format!("{}.oci.tar", platform.stem()),
                image::build(&files, image, architecture)?,
            ),
            rpm: rpm::build(&files, architecture)?,
            sbom: Entry { path: format!("sbom{suffix}.cdx.json"), ..sbom },
        })
    }

    fn files(&self) -> [&Entry; 5] {
        [&self.binary, &self.tarball, &self.image, &self.rpm, &self.sbom]
    }
}

/// An archive's files. The program and its SBOM come first.
fn contents(platform: Platform, program: Vec<u8>, shared: &Shared) -> Result<Vec<Entry>> {
    let binary = Entry::program(platform.program(), program);
    let crates = sbom::Crates::read(platform)?;
    let sbom = Entry::file("sbom.cdx.json", crates.cyclonedx(&binary, &shared.agents)?);
    let licences = Entry::file("THIRD-PARTY-LICENSES", crates.licences()?);
    Ok([&[binary, sbom, licences][..], &shared.agents, &shared.documents].concat())
}

fn pack(platform: Platform, files: &[Entry]) -> Result<Entry> {
    let stem = platform.stem();
    Ok(match platform {
        Platform::Windows => Entry::file(format!("{stem}.zip"), archive::zip(&stem, files)?),
        _ => Entry::file(format!("{stem}.tar.gz"), archive::gzip(&archive::tar(&stem, files)?)?),
    })
}

/// Those that lie beside the podpaths, of which the first is this machine's.
fn agents(podpaths: &[(Architecture, PathBuf)]) -> Result<Vec<Entry>> {
    build::host_agent(&podpaths[0].1)?;
    let agent = |architecture: Architecture| {
        let path = podpaths.iter().find_map(|(_, podpath)| build::agent_beside(podpath, architecture))?;
        Some(fs::read(path).map(|bytes| Entry::program(&architecture.agent(), bytes)))
    };
    Ok(Architecture::ALL.into_iter().filter_map(agent).collect::<Result<_, _>>()?)
}

fn macos_program(path: &Path) -> Result<(Platform, Vec<u8>)> {
    let read = || {
        let program = fs::read(path)?;
        anyhow::Ok((Platform::of_macos_program(&program)?, program))
    };
    read().with_context(|| format!("cannot pack {}", path.display()))
}

/// Whether a release from this machine can hold a cross-compiled arm64 binary. If amd64 cannot add it, this says why.
fn can_add_arm64() -> bool {
    let reason = match Architecture::HOST {
        Architecture::Arm64 => return false,
        Architecture::Amd64 if env::var_os("PODPATH_BIN").is_some() => "PODPATH_BIN names only one binary",
        Architecture::Amd64 if which("apt-get").is_none() => "its cross-compiler comes from Debian",
        Architecture::Amd64 => return true,
    };
    eprintln!("xtask: this release has no arm64 podpath, because {reason}");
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
