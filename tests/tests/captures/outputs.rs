//! Every output of captures holds no payload, and claims nothing that only a trace can show.

use std::fs;

use anyhow::Result;
use podpath_tests::hold_to_schema;
use podpath_tests::pair::plain;

use crate::report;
use crate::session::{CANARY, OVERLAY};

const INPUTS: [&str; 3] = ["nic", "any/a.pcap dumpcap/b.pcapng", "pod/client.pcap trace/b.podpath"];

/// Whether any five bytes of the canary are there, as they are or in hex.
fn has_canary(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    CANARY
        .windows(5)
        .any(|part| text.contains(&*String::from_utf8_lossy(part)) || text.contains(&hex::encode(part)))
}

#[test]
fn no_output_holds_payload() -> Result<()> {
    let Some(session) = &*OVERLAY else { return Ok(()) };
    for format in ["text", "json", "html", "junit", "pcapng", "prometheus"] {
        for input in INPUTS {
            let run = plain()
                .command(None)
                .arg("report")
                .args(session.files(input))
                .args(["-v", "-o", format])
                .output()?;
            assert_eq!(run.status.code(), Some(1), "{format} of {input}: {run:?}");
            assert!(
                run.stdout.len() > 500 && !has_canary(&run.stdout) && !has_canary(&run.stderr),
                "{format} of {input}"
            );
        }
    }
    for file in session.files("nic/a.pcap any/a.pcap any/b.pcap pod/client.pcap dumpcap/b.pcapng") {
        assert!(has_canary(&fs::read(&file)?));
        let run = plain().command(None).arg("inspect").arg(&file).output()?;
        assert!(
            run.status.success() && run.stdout.len() > 10_000 && !has_canary(&run.stdout),
            "{}",
            file.display()
        );
    }
    Ok(())
}

#[test]
fn the_json_keeps_to_the_schema() -> Result<()> {
    let Some(session) = &*OVERLAY else { return Ok(()) };
    hold_to_schema(
        "report",
        &INPUTS.iter().map(|input| report(&session.files(input))).collect::<Result<Vec<_>>>()?,
    )
}

#[test]
fn no_verdict_speaks_of_the_kernel() -> Result<()> {
    let Some(session) = &*OVERLAY else { return Ok(()) };
    for format in ["text", "html", "junit"] {
        let shown = plain().report(&session.files("any"), None, &["-v", "-o", format])?.stdout;
        let words = shown.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(words.contains("seen in a capture"), "{words}");
        for claim in ["in the kernel", "dropped on", "left a", "left b", "no rule", "Recorded on"] {
            assert!(!words.contains(claim), "{format} says `{claim}`: {words}");
        }
    }
    Ok(())
}

#[test]
fn no_policy_is_blamed_or_cleared() -> Result<()> {
    let Some(session) = &*OVERLAY else { return Ok(()) };
    let objects = session.folder().join("cluster.json");
    let run = plain().report(&session.files("nic"), Some(&objects), &["-o", "fix"])?;
    assert!(
        run.stdout.is_empty() && run.stderr.contains("can-reach") && !run.stderr.contains("lost after"),
        "{run:?}"
    );
    Ok(())
}

#[test]
fn doctor_finds_nothing_to_check() -> Result<()> {
    let Some(session) = &*OVERLAY else { return Ok(()) };
    let file = session.folder().join("nic/a.pcap");
    let run = plain().run(None, &["doctor".as_ref(), file.as_os_str()])?;
    let said = format!("{}{}", run.stdout, run.stderr);
    assert!(matches!(run.status.code(), Some(2 | 3)), "{run:?}");
    assert!(said.contains("holds only packets") && !said.contains('✓'), "{run:?}");
    Ok(())
}
