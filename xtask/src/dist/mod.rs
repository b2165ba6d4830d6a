//! Writes a release to dist/: the static binary, and each package that carries it.

mod archive;
mod image;
mod install_test;
mod rpm;
mod sbom;

use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

use self::archive::{Entry, sha256};
use crate::architecture::Architecture;
use crate::build::{self, Profile};
use crate::process::Run;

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
    /// Where the tarball will be published, for the krew manifest
    #[arg(long, value_name = "URL")]
    base_url: Option<String>,
    /// The name that the image gets when it is imported
    #[arg(long, value_name = "NAME:TAG", default_value_t = format!("localhost/podpath:{VERSION}"))]
    image: String,
    /// Then install podpath in each way, outside the checkout, and run the metrics-server scenario with each
    #[arg(long)]
    test: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let podpath = build::podpath(Profile::Release)?;
    let binary = Entry::program("podpath", fs::read(&podpath)?);
    let crates = sbom::Crates::read()?;
    let sbom = Entry::file("sbom.cdx.json", crates.cyclonedx(&binary)?);
    let mut files =
        vec![binary.clone(), sbom.clone(), Entry::file("THIRD-PARTY-LICENSES", crates.licences()?)];
    for name in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
        let text = fs::read(build::root().join(name)).with_context(|| format!("cannot read {name}"))?;
        files.push(Entry::file(name, text));
    }
    files.extend(manuals(&podpath)?);

    let stem = format!("podpath-{VERSION}-linux-{}", Architecture::HOST.name());
    let tarball = Entry::file(format!("{stem}.tar.gz"), archive::gzip(&archive::tar(&stem, &files)?)?);
    let image = Entry::file(format!("{stem}.oci.tar"), image::build(&files, &args.image)?);
    let rpm = rpm::build(&files)?;
    let krew = Entry::file("podpath.krew.yaml", krew(&tarball, &stem, args.base_url.as_deref()));
    let release = [&binary, &tarball, &image, &rpm, &krew, &sbom];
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
        install_test::run(&dist, &dist.join(tarball.path), &dist.join(rpm.path))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The release's image with this program in it, under its usual name.
pub fn image_of(podpath: &Path) -> Result<Vec<u8>> {
    image::build(&[Entry::program("podpath", fs::read(podpath)?)], &format!("localhost/podpath:{VERSION}"))
}

/// Completions and man pages, as the binary itself writes them, at their places under /usr.
fn manuals(podpath: &Path) -> Result<Vec<Entry>> {
    let mut files = Vec::new();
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

/// Without a base URL, the manifest serves `kubectl krew install --manifest … --archive …`.
fn krew(tarball: &Entry, folder: &str, base_url: Option<&str>) -> String {
    let base = base_url.map(|url| format!("{}/", url.trim_end_matches('/'))).unwrap_or_default();
    format!(
        "\
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: podpath
spec:
  version: v{VERSION}
  shortDescription: {SUMMARY}
  description: |
    {description}
  platforms:
  - selector:
      matchLabels:
        os: linux
        arch: {architecture}
    uri: {uri}
    sha256: \"{sha256}\"
    files:
    - from: {folder}/podpath
      to: .
    - from: {folder}/*LICENSE*
      to: .
    bin: podpath
",
        description = DESCRIPTION.join("\n    "),
        architecture = Architecture::HOST.name(),
        uri = serde_json::json!(base + &tarball.path),
        sha256 = sha256(&tarball.bytes),
    )
}
