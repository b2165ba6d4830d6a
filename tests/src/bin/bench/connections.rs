//! Many short connections, all traced, among which a rule drops a few.

use std::collections::BTreeSet;
use std::panic::resume_unwind;
use std::time::Instant;

use anyhow::Result;
use podpath_tests::load::{ShortCalls, knock, paced};
use podpath_tests::pair::{Pair, list, plain};
use podpath_tests::usage::Usage;
use serde_json::Value;

use crate::table::Table;
use crate::tracers::TRACED;

const RATE: u32 = 5000;
const COUNT: u16 = 25_000;
const CLIENTS: u16 = 2;
/// Each connection has its own port, by which the rule picks its share.
const FIRST_PORT: u16 = 10_000;
const ONE_IN: usize = 1000;

pub fn measure(table: &mut Table) -> Result<()> {
    let Pair { lab, .. } = &Pair::up()?;
    let web = lab.ip("web")?;
    // The clients' node only makes the load, so its rules need not take time from the node that is traced.
    lab.at("a")?.run("nft flush ruleset")?;
    let doomed: BTreeSet<u16> = (FIRST_PORT..FIRST_PORT + COUNT).skip(ONE_IN / 2).step_by(ONE_IN).collect();
    let ports = doomed.iter().map(u16::to_string).collect::<Vec<_>>().join(", ");
    let rules = format!(
        "table ip bench {{ chain forward {{ type filter hook forward priority -5; tcp sport {{ {ports} }} drop; }}; }}"
    );
    lab.at("b")?.feed("nft", &["-f", "-"], &rules)?;

    let recording = lab.record(&plain(), &["b"], &["--to", &web.to_string()])?;
    let usage = Usage(recording.traces[0].id());
    let (began, used) = (Instant::now(), usage.processor_time()?);
    let client = |number: u16| {
        let (server, mut waiting) = ((web, TRACED + number), Vec::new());
        let calls = ShortCalls::new(lab.at("web")?, server.into())?;
        lab.at("a")?.enter(|| {
            paced((COUNT / CLIENTS).into(), RATE / u32::from(CLIENTS), |index| {
                match FIRST_PORT + number * (COUNT / CLIENTS) + index as u16 {
                    port if doomed.contains(&port) => knock(port, server).map(|socket| waiting.push(socket)),
                    port => calls.call(port),
                }
            })
        })
    };
    let rate = std::thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|number| scope.spawn(move || client(number))).collect();
        let rates =
            clients.into_iter().map(|client| client.join().unwrap_or_else(|panic| resume_unwind(panic)));
        rates.sum::<Result<f64>>()
    })?;
    let cores = (usage.processor_time()? - used).div_duration_f64(began.elapsed());
    let peak = usage.peak_mib()?;
    let (files, printed) = recording.finish()?;

    let report = plain().report(&files, None, &["-o", "json"])?.with_verdicts()?.json()?;
    let flows = list(&report["flows"]);
    let with = |outcome| flows.iter().filter(move |flow| flow["verdict"]["outcome"] == outcome);
    let is_doomed = |flow: &&Value| doomed.iter().any(|&port| flow["sport"] == port);
    let (found, delivered) = (with("dropped").filter(is_doomed).count(), with("delivered").count());
    let others = flows.len() - found - delivered;
    let lost: u64 = list(&report["nodes"]).iter().filter_map(|node| node["lost_events"].as_u64()).sum();
    let is_said_live = printed[0].stdout.contains(&format!(": {} dropped, ", doomed.len()));
    table.goal(
        &format!(
            "{COUNT} short connections traced on the server's node, of which a rule drops {}",
            doomed.len()
        ),
        format_args!(
            "{rate:.0} a second: {found} dropped, {delivered} delivered, {others} other; {lost} events lost"
        ),
        "5,000 a second; all those and no other, live and in the report",
        rate >= f64::from(RATE) * 0.99 && found == doomed.len() && others == 0 && is_said_live,
    );
    table.note("… podpath's reader takes", format_args!("{:.0}% of a core, {peak:.0} MiB", cores * 100.0));
    Ok(())
}
