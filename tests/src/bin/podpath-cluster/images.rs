//! The images that the nodes start with. None can be pulled, so each is put together here.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::STATE;

/// What podpath documents that it needs or uses, the server of the `web` pods, and a real client.
const APPLETS: &str = "sh head chmod mkdir rm sleep gzip sha256sum httpd wget timeout";

pub fn write(root: &Path) -> Result<()> {
    let busybox = fs::read(root.join("bin/busybox"))?;
    image("pause", &["/sleep", "2147483647"], &[("sleep", &busybox)], "")?;
    image("busybox", &[], &[("bin/busybox", &busybox), ("www/index.html", &[b'.'; 5000])], APPLETS)?;

    // Like metrics-server's, it has no shell.
    let (certificate, key) =
        (fs::read(format!("{STATE}/server.crt"))?, fs::read(format!("{STATE}/server.key"))?);
    let server = fs::read("/proc/self/exe")?;
    image(
        "server",
        &["/server"],
        &[("server", &server), ("server.crt", &certificate), ("server.key", &key)],
        "",
    )
}

fn image(name: &str, entrypoint: &[&str], files: &[(&str, &[u8])], applets: &str) -> Result<()> {
    let layer = archive(files, applets)?;
    let digest: String = Sha256::digest(&layer).iter().map(|byte| format!("{byte:02x}")).collect();
    let config = json!({
        "os": "linux",
        "architecture": "amd64",
        "config": {"Entrypoint": entrypoint, "Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{digest}")]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [format!("lab.test/{name}:1")], "Layers": ["layer.tar"]}]);
    let (config, manifest) = (config.to_string(), manifest.to_string());
    let parts = [
        ("layer.tar", &layer[..]),
        ("config.json", config.as_bytes()),
        ("manifest.json", manifest.as_bytes()),
    ];
    Ok(fs::write(format!("{STATE}/images/{name}.tar"), archive(&parts, "")?)?)
}

fn archive(files: &[(&str, &[u8])], applets: &str) -> Result<Vec<u8>> {
    let header = |kind, size: usize| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(0o755);
        header.set_size(size as u64);
        header
    };
    let mut tar = tar::Builder::new(Vec::new());
    for &(path, bytes) in files {
        tar.append_data(&mut header(tar::EntryType::Regular, bytes.len()), path, bytes)?;
    }
    for applet in applets.split_whitespace() {
        tar.append_link(&mut header(tar::EntryType::Symlink, 0), format!("bin/{applet}"), "busybox")?;
    }
    Ok(tar.into_inner()?)
}
