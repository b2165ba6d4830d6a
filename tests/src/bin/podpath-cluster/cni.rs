//! The nodes' CNI plugin: it assigns an address from the node's block, and has the lab wire the pod.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::process::ExitCode;
use std::{env, io};

use anyhow::{Context, Result};
use podpath_lab::{Family, Netns, Pod, Tools, wiring};
use serde_json::{Value, json};

const VERSION: &str = "0.4.0";
/// A file for each address in use, which holds its container's id.
const LEASES: &str = "/run/leases";

pub fn run(command: &str) -> ExitCode {
    // The runtime fails if its configuration is not read.
    io::stdin().read_to_end(&mut Vec::new()).ok();
    let result = match command {
        "ADD" => add(),
        "DEL" => release().map(|()| json!({})),
        _ => Ok(json!({"cniVersion": VERSION, "supportedVersions": [VERSION]})),
    };
    let code = if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    println!("{}", result.unwrap_or_else(|error| json!({"code": 999, "msg": format!("{error:#}")})));
    code
}

fn add() -> Result<Value> {
    let (cluster, tools) = (crate::model(), Tools::default());
    let node = cluster.find_node(fs::read_to_string("/proc/sys/kernel/hostname")?.trim())?;
    let arguments = env::var("CNI_ARGS")?;
    let argument = |key| arguments.split(';').find_map(|pair| pair.strip_prefix(key)).context(key);
    let name = format!("{}/{}", argument("K8S_POD_NAMESPACE=")?, argument("K8S_POD_NAME=")?);

    fs::create_dir_all(LEASES)?;
    let lease = |address| Some((address, File::create_new(format!("{LEASES}/{address}")).ok()?));
    let (address, mut file) =
        node.block[Family::V4].hosts().skip(7).find_map(lease).context("the block is full")?;
    file.write_all(env::var("CNI_CONTAINERID")?.as_bytes())?;

    let mut pod = Pod::new(&name, &node.name);
    pod.address.v4 = address;
    let sandbox = env::var("CNI_NETNS")?;
    let (inside, outside) = (Netns::open(&sandbox, &tools)?, Netns::open("/proc/self/ns/net", &tools)?);
    // A pod of the same name may just have gone, and its namespace with it only later.
    outside.ip(&format!("link delete {}\n", wiring::veth_name(&cluster, &pod))).ok();
    outside.ip(&format!("route delete {address}\n")).ok();
    wiring::prepare(&cluster, &inside, false)?;
    wiring::attach(&cluster, &pod, &inside, &outside)?;
    Ok(json!({
        "cniVersion": VERSION,
        "interfaces": [{"name": "eth0", "sandbox": sandbox}],
        "ips": [{"version": "4", "interface": 0, "address": format!("{address}/32")}],
    }))
}

/// The veth goes with the pod's namespace.
fn release() -> Result<()> {
    let container = env::var("CNI_CONTAINERID")?;
    let leases = Path::new(LEASES).read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let mut own = leases.filter(|lease| fs::read_to_string(lease).is_ok_and(|holder| holder == container));
    Ok(own.try_for_each(fs::remove_file)?)
}
