//! What doctor says that a trace can see, and that its checks go on where none can run.

use anyhow::Result;
use podpath_tests::pair::Pair;
use podpath_tests::surroundings::Surroundings;

use crate::{Checkup, text};

#[test]
fn this_kernel_can_be_traced() -> Result<()> {
    let tracing = &Checkup::of(&Pair::up()?.lab, "b")?.json["tracing"];
    assert_eq!(tracing["possible"], true, "{tracing}");
    assert!(tracing["sees"].to_string().contains("\"drops\""), "{tracing}");
    Ok(())
}

#[test]
fn a_kernel_that_is_too_old_to_trace_is_still_checked() -> Result<()> {
    let lab = Pair::up()?.lab;
    lab.at("b")?.run("iptables-legacy -A INPUT -p tcp --dport 10250 -j DROP")?;
    // With this personality, uname gives a release that begins with 2.6.
    let old = Surroundings::host().emptying("/sys/kernel/btf").podpath().through("setarch", &["--uname-2.6"]);
    let run = old.run(Some(lab.at("b")?), &["doctor", "-o", "json"])?;
    let checkup = Checkup { json: run.json()?, exit: run.status.code() };
    checkup.finding("firewall", &["10250"]);
    let tracing = &checkup.json["tracing"];
    assert!(tracing["possible"] == false && text(&tracing["limits"][0]).contains("too old"), "{tracing}");
    Ok(())
}

#[test]
fn without_root_it_checks_what_anyone_may_read() -> Result<()> {
    let lab = Pair::up()?.lab;
    let checkup = Checkup::amid(&Surroundings::host().unprivileged(), &lab, "b")?;
    assert_eq!(checkup.exit, Some(3), "{:#}", checkup.json);
    assert_eq!([checkup.status("forwarding"), checkup.status("firewall")], ["passed", "unknown"]);
    assert!(text(&checkup.json["tracing"]["limits"][0]).contains("root"), "{:#}", checkup.json);
    Ok(())
}
