//! An image that holds only podpath, as an OCI layout in a tar. It also has Docker's manifest.json,
//! for the importers that know only that.

use anyhow::Result;
use serde_json::{Value, json};

use super::archive::{self, Entry, sha256};
use super::{LICENSE, SUMMARY, VERSION};
use crate::architecture::Architecture;

/// `files` are the tarball's; the image takes the binary, the agents and the licences.
pub fn build(files: &[Entry], name: &str, architecture: Architecture) -> Result<Vec<u8>> {
    let wanted = files
        .iter()
        .filter(|file| file.path == "podpath" || file.is_agent() || file.path.contains("LICENSE"));
    let mut tree = vec![Entry::folder("tmp", 0o1777)];
    tree.extend(wanted.map(Entry::installed));
    let layer = archive::tar("", &tree)?;

    let platform = json!({"os": "linux", "architecture": architecture.name()});
    let config = json!({
        "os": platform["os"],
        "architecture": platform["architecture"],
        "config": {
            "Entrypoint": ["/usr/bin/podpath"],
            "Env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"],
            "Labels": {
                "org.opencontainers.image.title": "podpath",
                "org.opencontainers.image.description": SUMMARY,
                "org.opencontainers.image.version": VERSION,
                "org.opencontainers.image.licenses": LICENSE,
            },
        },
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))]},
    });
    let config = Blob::new("config.v1+json", config.to_string().into());
    let layer = Blob::new("layer.v1.tar+gzip", archive::gzip(&layer)?);
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": media_type("manifest.v1+json"),
        "config": config.descriptor,
        "layers": [layer.descriptor],
    });
    let mut manifest = Blob::new("manifest.v1+json", manifest.to_string().into());
    manifest.descriptor["platform"] = platform;
    manifest.descriptor["annotations"] =
        json!({"io.containerd.image.name": name, "org.opencontainers.image.ref.name": name});

    let index = json!({"schemaVersion": 2, "mediaType": media_type("index.v1+json"), "manifests": [manifest.descriptor]});
    let docker = json!([{"Config": config.file.path, "RepoTags": [name], "Layers": [layer.file.path]}]);
    let layout = [
        Entry::file("oci-layout", json!({"imageLayoutVersion": "1.0.0"}).to_string()),
        Entry::file("index.json", index.to_string()),
        Entry::file("manifest.json", docker.to_string()),
        manifest.file,
        config.file,
        layer.file,
    ];
    archive::tar("", &layout)
}

struct Blob {
    descriptor: Value,
    file: Entry,
}

impl Blob {
    fn new(kind: &str, bytes: Vec<u8>) -> Self {
        let sum = sha256(&bytes);
        let descriptor =
            json!({"mediaType": media_type(kind), "digest": format!("sha256:{sum}"), "size": bytes.len()});
        Self { descriptor, file: Entry::file(format!("blobs/sha256/{sum}"), bytes) }
    }
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}
