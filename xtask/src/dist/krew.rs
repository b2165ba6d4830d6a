//! The manifest for krew, kubectl's plugin manager.

use super::archive::{Entry, sha256};
use super::platform::Platform;
use super::{DESCRIPTION, SUMMARY, VERSION};

/// Without a base URL, the manifest serves `kubectl krew install --manifest … --archive …`.
pub fn manifest<'a>(archives: impl Iterator<Item = (Platform, &'a Entry)>, base_url: Option<&str>) -> String {
    let base = base_url.map(|url| format!("{}/", url.trim_end_matches('/'))).unwrap_or_default();
    let platforms: String = archives.map(|(platform, archive)| entry(platform, archive, &base)).collect();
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

fn entry(platform: Platform, archive: &Entry, base: &str) -> String {
    format!(
        "  - selector:
      matchLabels:
        os: {os}
        arch: {name}
    uri: {uri}
    sha256: \"{sha256}\"
    files:
    - from: {folder}/{program}
      to: .
    - from: {folder}/podpath-agent-*
      to: .
    - from: {folder}/*LICENSE*
      to: .
    bin: {program}
",
        os = platform.os(),
        name = platform.architecture().name(),
        program = platform.program(),
        uri = serde_json::json!(format!("{base}{}", archive.path)),
        sha256 = sha256(&archive.bytes),
        folder = platform.stem(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::architecture::Architecture::{Amd64, Arm64};

    #[test]
    fn each_platform_gets_its_own_archive_with_the_agents() {
        let expected = [
            (Platform::Linux(Amd64), "linux", "amd64", "podpath"),
            (Platform::Linux(Arm64), "linux", "arm64", "podpath"),
            (Platform::Macos(Arm64), "darwin", "arm64", "podpath"),
            (Platform::Windows, "windows", "amd64", "podpath.exe"),
        ];
        let archives =
            expected.map(|(_, os, name, _)| Entry::file(format!("{os}.{name}"), [os, name].concat()));
        let platforms = expected.iter().map(|it| it.0).zip(&archives);
        let manifest = manifest(platforms, Some("https://example.org/v1/"));
        let entries: Vec<_> = manifest.split("\n  - selector:").skip(1).collect();
        assert_eq!(entries.len(), expected.len(), "{manifest}");
        for ((entry, archive), (_, os, name, program)) in entries.into_iter().zip(archives).zip(expected) {
            for line in [
                format!("os: {os}\n"),
                format!("arch: {name}\n"),
                format!("uri: \"https://example.org/v1/{}\"\n", archive.path),
                format!("sha256: \"{}\"\n", sha256(&archive.bytes)),
                format!("from: podpath-{VERSION}-{os}-{name}/{program}\n"),
                format!("from: podpath-{VERSION}-{os}-{name}/podpath-agent-*\n"),
                format!("bin: {program}"),
            ] {
                assert!(entry.contains(&line), "no {line:?} in {entry}");
            }
        }
    }
}
