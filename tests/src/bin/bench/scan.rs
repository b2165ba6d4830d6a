//! Scans of every port, as fast as one core sends them, amid which another flow fails.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use podpath_lab::Seen;
use podpath_tests::load::spray;
use podpath_tests::pair::{OPEN, Pair, plain};
use podpath_tests::usage::Usage;

use crate::table::Table;

const LEAD: Duration = Duration::from_secs(5);

pub fn measure(table: &mut Table) -> Result<()> {
    let pair = Pair::up()?;
    let (lab, rule) = (&pair.lab, format!("FORWARD -p tcp -m tcp --dport {OPEN} -j DROP"));
    let web = lab.ip("web")?;
    lab.at("b")?.run("iptables-nft -t raw -I PREROUTING -i vxlan.calico -p udp -j DROP")?;
    // Tracking so many flows would fill the scanner's own table.
    lab.at("a")?.run(&format!("iptables-nft -t raw -I OUTPUT -d {web} -p udp -j NOTRACK"))?;
    let recording = lab.record(&plain(), &["b"], &[""; 0])?;

    let (began, is_over) = (Instant::now(), AtomicBool::new(false));
    let mut sent = 0_u32;
    let ports =
        (1..=u16::MAX).cycle().take_while(|_| !is_over.load(Ordering::Relaxed)).inspect(|_| sent += 1);
    std::thread::scope(|scope| {
        let scan = scope.spawn(|| lab.at("a")?.enter(|| spray(ports.map(|port| (web, port)))));
        std::thread::sleep(LEAD);
        let called = lab.at("b").and_then(|node| node.run(&format!("iptables-nft -I {rule}")));
        let called = called.and_then(|_| pair.call(OPEN, Seen::Timeout));
        std::thread::sleep(LEAD);
        is_over.store(true, Ordering::Relaxed);
        called.and(scan.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })?;
    let (seconds, peak) = (began.elapsed().as_secs_f64(), Usage(recording.traces[0].id()).peak_mib()?);
    let (files, printed) = recording.finish()?;
    let is_found = printed[0].stdout.contains(&rule);
    table.goal(
        "A port scan that a rule drops, and another fault",
        format_args!(
            "{:.0} packets a second: {peak:.0} MiB, {:.0} MB a minute; the other rule is {}",
            f64::from(sent) / seconds,
            files[0].metadata()?.len() as f64 / 1e6 * 60.0 / seconds,
            if is_found { "named" } else { "missed" }
        ),
        "under 64 MiB; named",
        peak < 64.0 && is_found,
    );
    Ok(())
}
