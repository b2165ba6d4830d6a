//! The page in a real browser.

use anyhow::Result;
use serde_json::json;

use crate::browser::Browser;
use crate::has;
use crate::incident::{INCIDENTS, Incident, MARKUP, SCANNED};

const TAB: u32 = 9;

/// None where there is no browser.
pub fn open(incident: &Incident, name: &str) -> Result<Option<Browser>> {
    if !has("chromium") {
        return Ok(None);
    }
    let mut browser = Browser::start()?;
    browser.open(&incident.save("html", name)?)?;
    Ok(Some(browser))
}

/// It asked for nothing but itself, and neither its script nor its security policy complained.
#[track_caller]
pub fn assert_undisturbed(page: &Browser) {
    assert_eq!(page.events("Network.requestWillBeSent").len(), 1);
    for error in ["Runtime.exceptionThrown", "Log.entryAdded"] {
        assert!(page.events(error).is_empty(), "{:?}", page.events(error));
    }
}

#[test]
fn the_page_tells_the_incident_to_any_reader() -> Result<()> {
    let Some(mut page) = open(&INCIDENTS.metrics, "report.html")? else { return Ok(()) };
    begins_with_the_verdict(&mut page)?;
    draws_the_path(&mut page)?;
    works_by_keyboard(&mut page)?;
    filters_by_node(&mut page)?;
    is_readable_in_each_medium(&mut page)?;
    page.eval("dispatchEvent(new Event('beforeprint'))")?;
    assert!(page.shown("#manifests pre")?.concat().contains("kind: NetworkPolicy"), "paper has the fix");
    assert_undisturbed(&page);
    Ok(())
}

fn begins_with_the_verdict(page: &mut Browser) -> Result<()> {
    assert_eq!(page.shown("h1")?, ["✗ Dropped on server-1 by NetworkPolicy (2 of 3 flows failed)"]);
    let sections = page.eval("[...document.querySelectorAll('section:not(#timeline)')].map(it => it.id)")?;
    assert_eq!(sections, json!(["verdicts", "matrix", "flows", "paths", "nodes"]));
    let faults = page.shown(".fault")?;
    assert_eq!(faults.len(), 1);
    for words in ["Dropped on server-1", "kube-system/default-network-policy", "TCP 10250"] {
        assert!(faults[0].contains(words), "{faults:?}");
    }
    // Each cell says in a word and a mark what its colour says.
    assert_eq!(page.shown("#matrix td")?, ["✓ delivered", "✗ dropped", "✗ dropped"]);
    Ok(())
}

fn draws_the_path(page: &mut Browser) -> Result<()> {
    assert_eq!(page.shown("svg .name")?, ["server-2", "server-1"]);
    assert_eq!(page.shown("svg .failure .title")?, ["dropped in FORWARD"]);
    assert!(page.shown("svg .label")?.concat().starts_with("VXLAN 4096"));
    let rule = page.shown(".steps .highlighted")?;
    assert!(rule.len() == 1 && rule[0].contains("Drop if no policies passed packet"), "{rule:?}");
    let overflowing = "[...document.querySelectorAll('.stop text')]
        .filter(it => it.getBBox().width + 10 > it.parentNode.querySelector('rect').getBBox().width).length";
    assert_eq!(page.eval(overflowing)?, 0);
    Ok(())
}

fn works_by_keyboard(page: &mut Browser) -> Result<()> {
    let tab_to = |page: &mut Browser, selector: &str| {
        for _ in 0..30 {
            page.press("Tab", TAB, "")?;
            if page.eval(&format!("document.activeElement.matches({selector:?})"))? == true {
                return Ok(());
            }
        }
        anyhow::bail!("the Tab key never reaches {selector}")
    };
    tab_to(page, "#matrix .good a")?;
    page.press("Enter", 13, "\r")?;
    assert_eq!(page.shown(".flow.good .reply .line")?.len(), 1, "the link unfolds the delivered flow");

    page.eval("document.querySelector('#matrix a').focus()")?;
    tab_to(page, "[value=dropped]")?;
    page.press(" ", 32, " ")?;
    assert_eq!(page.shown(".flow")?.len(), 1);
    page.press(" ", 32, " ")?;
    assert_eq!(page.shown(".flow")?.len(), 3);
    Ok(())
}

fn filters_by_node(page: &mut Browser) -> Result<()> {
    page.eval("document.querySelector('select').focus()")?;
    page.press("End", 35, "")?;
    let shown = page.shown(".flow > summary")?;
    assert!(shown.len() == 1 && shown[0].contains("server-3 →"), "{shown:?}");
    page.press("Home", 36, "")
}

/// The page's background, and the least contrast, as WCAG defines it, that any text has against what is behind it.
const CONTRAST: &str = "(() => {
    const light = colour => colour.match(/[0-9.]+/g).slice(0, 3).map(it => it / 255)
        .map(it => it <= 0.04045 ? it / 12.92 : ((it + 0.055) / 1.055) ** 2.4)
        .reduce((sum, it, at) => sum + it * [0.2126, 0.7152, 0.0722][at], 0.05);
    const behind = it => (colour => colour.startsWith('rgba') ? behind(it.parentElement) : colour)
        (getComputedStyle(it).backgroundColor);
    const ratios = [...document.querySelectorAll('body *:not(svg *, select, option, input, script)')]
        .map(it => light(getComputedStyle(it).color) / light(behind(it)));
    return [light(behind(document.body)) > 0.5, Math.min(...ratios.map(it => Math.max(it, 1 / it)))];
})()";

pub fn is_readable_in_each_medium(page: &mut Browser) -> Result<()> {
    for (media, scheme, is_light) in
        [("screen", "light", true), ("screen", "dark", false), ("print", "dark", true)]
    {
        let features = json!([{"name": "prefers-color-scheme", "value": scheme}]);
        page.ask("Emulation.setEmulatedMedia", json!({"media": media, "features": features}))?;
        let (light, contrast): (bool, f64) = serde_json::from_value(page.eval(CONTRAST)?)?;
        assert!(light == is_light && contrast >= 4.5, "{media} {scheme}: {light} {contrast}");
        assert_eq!(page.shown("#filter")?.is_empty(), media == "print");
    }
    Ok(())
}

#[test]
fn a_reply_is_dropped_in_the_clients_column() -> Result<()> {
    let Some(mut page) = open(&INCIDENTS.late, "report.html")? else { return Ok(()) };
    assert_eq!(page.shown("svg .name")?, ["server-2", "server-1"]);
    assert_eq!(
        page.shown("svg .stop .title")?,
        ["host network", "dropped in INPUT", "eth0", "eth0", "host network"]
    );
    assert_eq!(page.shown("#matrix td")?, ["✗ dropped 1 of 2"]);
    Ok(())
}

#[test]
fn markup_from_a_rule_or_a_label_stays_text() -> Result<()> {
    let Some(mut page) = open(&INCIDENTS.hostile, "report.html")? else { return Ok(()) };
    assert!(page.shown(".fault dd")?.concat().contains(&format!("note={MARKUP}")));
    assert!(page.shown(".steps .highlighted")?.concat().contains(MARKUP));
    let code = page.shown("#verdicts code, #verdicts pre.copy, #flows code")?;
    assert!(!code.contains(&"reboot".to_owned()), "backticks from outside made a command: {code:?}");
    assert_eq!(page.eval("[document.images.length, document.scripts.length]")?, json!([0, 1]));
    assert_undisturbed(&page);
    Ok(())
}

/// What keeps it quick is that a flow costs a few elements, and only the first few get a picture.
#[test]
fn ten_thousand_flows_make_a_small_page() -> Result<()> {
    let Some(mut page) = open(&INCIDENTS.scan, "report.html")? else { return Ok(()) };
    let count = |page: &mut Browser, selector: &str| -> Result<u64> {
        Ok(serde_json::from_value(page.eval(&format!("document.querySelectorAll({selector:?}).length"))?)?)
    };
    let flows = count(&mut page, ".flow")?;
    assert!(flows > u64::from(SCANNED) * 9 / 10, "{flows} flows");
    assert!(count(&mut page, "*")? < 8 * flows);
    page.eval("document.querySelector('[value=refused]').click()")?;
    assert_eq!(count(&mut page, ".flow[data-outcome=refused]:not([hidden])")?, 0);
    assert_undisturbed(&page);
    Ok(())
}
