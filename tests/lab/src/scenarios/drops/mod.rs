//! Drops that no rule and no route makes: at a socket, a queue, a bridge or an IPsec policy, or for an address.

pub(super) mod bridge;
pub(super) mod ipsec;
pub(super) mod martian;
pub(super) mod nested;
pub(super) mod queue;
pub(super) mod socket;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::scenario::{CLIENT, Flow, Scenario, Stage, from};
use crate::{Client, Pod, Seen};

const BURST: usize = 24;

pub(super) fn all() -> Vec<Scenario> {
    [socket::all(), queue::all(), martian::all(), ipsec::all(), bridge::all(), nested::all()].concat()
}

/// Runs the commands that come with advice, each where the verdict says.
fn run_commands(report: &Value, stage: &Stage) -> Result<()> {
    let flows = report["flows"].as_array().into_iter().flatten();
    let mut commands: Vec<_> =
        flows.filter_map(|flow| flow["verdict"]["fix_commands"].as_array()).flatten().collect();
    commands.dedup();
    ensure!(!commands.is_empty(), "no verdict has a command");
    for command in commands {
        let has_address = |pod: &&Pod| command["address"] == pod.address[stage.plan.family].to_string();
        let pod = stage.lab.cluster.pods.iter().find(has_address).map(Pod::full_name);
        let place = pod.as_deref().or(command["node"].as_str()).context("a command has no place")?;
        stage.lab.at(place)?.run(command["command"].as_str().context("a command has no text")?)?;
    }
    Ok(())
}

/// The commands let [`CLIENT`]'s usual call through.
fn commands_cure(report: &Value, stage: &Stage) -> Result<()> {
    run_commands(report, stage)?;
    is_answered(stage, &from(CLIENT).build_client(stage)?, CLIENT)
}

fn is_answered(stage: &Stage, client: &Client, place: &str) -> Result<()> {
    let seen = client.run(stage.lab.at(place)?)?.seen;
    ensure!(seen == Seen::Answered, "after the fix, the client saw {seen:?}");
    Ok(())
}

/// After the outcome: the client sends [`BURST`] datagrams of about 1 kB at once, and waits for nothing.
fn in_a_burst(flow: Flow) -> Flow {
    flow.client(Client::one_way).seeing(Seen::Sent).talk(|_, client, netns| {
        // IPv6 datagrams can be told apart only by their size.
        let send =
            |number: usize| client.clone().source_port(40_000).payload(vec![0; 1000 + number]).run(netns);
        (1..BURST).try_for_each(|number| send(number).map(drop))?;
        send(0)
    })
}
