//! A container inside a pod, as with Docker in Docker, whose link has a larger MTU than the pod's.

use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};

use crate::scenario::{A, B, CLIENT, Flow, Scenario, Stage, from};
use crate::timeouts::{long_timeout, short_timeout};
use crate::{Attempt, Client, FABRIC, Netns, Seen, wiring};

const PORT: u16 = 8443;
const ANSWER: [u8; 4000] = [7; 4000];

struct Container(Netns);

fn add_container(stage: &Stage, mtu: u32) -> Result<()> {
    let pod = stage.lab.at(CLIENT)?;
    let container = pod.sibling()?;
    wiring::prepare(&stage.lab.cluster, &container, false)?;
    pod.ip(&format!(
        "link add docker0 mtu {mtu} up type bridge
        address add 192.168.99.1/24 dev docker0
        link add inner mtu {mtu} master docker0 up type veth peer name eth0 mtu {mtu} netns {}\n",
        container.path().display()
    ))?;
    container
        .ip("link set eth0 up\naddress add 192.168.99.2/24 dev eth0\nroute add default via 192.168.99.1\n")?;
    stage.run(
        CLIENT,
        "sysctl net.ipv4.ip_forward=1 && <iptables> -t nat -A POSTROUTING -o eth0 -j MASQUERADE",
    )?;
    pod.settle()?;
    container.settle()?;
    stage.hold(Container(container));
    Ok(())
}

fn in_container<T>(stage: &Stage, work: impl FnOnce(&Netns) -> Result<T>) -> Result<T> {
    let container: Container = stage.take().context("the pod has no container")?;
    let result = work(&container.0);
    stage.hold(container);
    result
}

/// A short request, and an answer that needs full-sized packets.
fn download(stage: &Stage, client: &Client, wait: Seen) -> Result<Attempt> {
    let timeout = if wait == Seen::Silence { short_timeout() } else { long_timeout() };
    in_container(stage, |container| {
        client.talk(container, |connection| {
            let mut socket = &connection.socket;
            socket.set_read_timeout(Some(timeout))?;
            socket.write_all(b"GET\n")?;
            Ok(socket.read_exact(&mut [0; ANSWER.len()])?)
        })
    })
}

fn to_server() -> Flow {
    from(CLIENT).to(B, PORT)
}

/// The server is on a host with an MTU of 1500, and no ICMP error reaches it.
fn nested(name: &str, about: &str, mtu: fn(&Stage) -> u32) -> Scenario {
    Scenario::new(name, about)
        .step(move |stage| add_container(stage, mtu(stage)))
        .run(FABRIC, "<iptables> -A FORWARD -p icmp -j DROP")
        .serve_streams(B, Some(PORT), |mut stream| {
            stream.read_exact(&mut [0; 4])?;
            stream.write_all(&ANSWER)?;
            stream.read(&mut [0]).map(drop)
        })
}

pub(in crate::scenarios) fn larger_mtu() -> Scenario {
    let stalls = to_server().talk(|stage, client, _| download(stage, client, Seen::Silence));
    nested("container-in-pod-mtu", "a bridge inside the pod has an MTU of 1500", |_| 1500)
        .flow(stalls.dropped("mtu", A).on_reply().seeing(Seen::Silence).fix_says("docker0").fix_says("1450"))
        .reports(|_, stage| {
            in_container(stage, |container| container.ip("link set eth0 mtu 1450\n"))?;
            let seen = download(stage, &to_server().build_client(stage)?, Seen::Answered)?.seen;
            ensure!(seen == Seen::Answered, "with the advised MTU, the client saw {seen:?}");
            Ok(())
        })
}

pub(super) fn all() -> Vec<Scenario> {
    let works = to_server().talk(|stage, client, _| download(stage, client, Seen::Answered));
    vec![
        larger_mtu(),
        nested("container-in-pod", "the same with the pod's MTU", |stage| stage.lab.cluster.pod_mtu())
            .flow(works.delivered(B)),
    ]
}
