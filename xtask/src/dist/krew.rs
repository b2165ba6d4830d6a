//! The manifest for krew, kubectl's plugin manager.

use super::archive::{Entry, sha256};
use super::{DESCRIPTION, SUMMARY, VERSION, stem};
use crate::architecture::Architecture;

/// Without a base URL, the manifest serves `kubectl krew install --manifest … --archive …`.
pub fn manifest<'a>(
    tarballs: impl Iterator<Item = (Architecture, &'a Entry)>,
    base_url: Option<&str>,
) -> String {
    let base = base_url.map(|url| format!("{}/", url.trim_end_matches('/'))).unwrap_or_default();
    let platforms: String =
        tarballs.map(|(architecture, tarball)| platform(architecture, tarball, &base)).collect();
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
{platforms}",
        description = DESCRIPTION.join("\n    "),
    )
}

fn platform(architecture: Architecture, tarball: &Entry, base: &str) -> String {
    format!(
        "  - selector:
      matchLabels:
        os: linux
        arch: {name}
    uri: {uri}
    sha256: \"{sha256}\"
    files:
    - from: {folder}/podpath
      to: .
    - from: {folder}/*LICENSE*
      to: .
    bin: podpath
",
        name = architecture.name(),
        uri = serde_json::json!(format!("{base}{}", tarball.path)),
        sha256 = sha256(&tarball.bytes),
        folder = stem(architecture),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_processor_gets_its_own_tarball() {
        let (amd64, arm64) = (Entry::file("a.tar.gz", "one"), Entry::file("b.tar.gz", "another"));
        let tarballs = [(Architecture::Amd64, &amd64), (Architecture::Arm64, &arm64)];
        let manifest = manifest(tarballs.into_iter(), Some("https://example.org/v1/"));
        let platforms: Vec<_> = manifest.split("\n  - selector:").skip(1).collect();
        assert_eq!(platforms.len(), 2, "{manifest}");
        for (platform, (name, tarball)) in platforms.into_iter().zip([("amd64", amd64), ("arm64", arm64)]) {
            for line in [
                format!("arch: {name}\n"),
                format!("uri: \"https://example.org/v1/{}\"\n", tarball.path),
                format!("sha256: \"{}\"\n", sha256(&tarball.bytes)),
                format!("from: podpath-{VERSION}-linux-{name}/podpath\n"),
            ] {
                assert!(platform.contains(&line), "no {line:?} in {platform}");
            }
        }
    }
}
