//! `no_listener` behind iptables' TPROXY, which drops a packet when no socket has its port.

use super::Suspects;
use crate::Finding;
use crate::diagnose::steering::owner::{self, RuleOwner};
use crate::diagnose::{Cause, Evidence};
use podpath_netfilter::{Decision, Query, RuleRef};
use podpath_recording::Section;

pub fn without_proxy(suspects: &Suspects<'_, '_>) -> Option<Finding> {
    suspects.symptom.filter(|it| it.cause == Cause::Firewall && it.rules.culprit.is_none())?;
    let passage = suspects.passages.last()?;
    // A tc program may have set the mark that the rule goes by, after the probe saw the packet come in.
    let marks = [Some(passage.first_mark), passage.last_mark()];
    let ruleset = passage.ruleset()?;
    let mut endings =
        marks.into_iter().flat_map(|mark| ruleset.replay(&Query { mark, ..passage.query() }).endings);
    let (port, ending) = endings.find_map(|ending| {
        let port = proxy_port(ending.rule.as_ref()?).filter(|_| ending.result == Decision::Unknown)?;
        Some((if port == 0 { passage.before.dport } else { port }, ending))
    })?;
    let state = passage.full_state().filter(|state| state.has(Section::Listeners))?;
    if state.listeners.iter().any(|one| (one.proto, one.port) == (passage.before.proto, port)) {
        return None;
    }
    let rule = ending.rule.as_ref()?;
    let what = format!("{} hands it to a proxy on port {port}, where nothing listens", owner::name(rule));
    let proxy =
        RuleOwner::of(rule).map_or_else(|| "the proxy".to_owned(), |owner| format!("{owner}'s proxy"));
    let mut finding = Finding::new(Cause::NoListener, Evidence::Inferred, what)
        .because("TPROXY drops a packet for which it finds no socket, so the client is not told.")
        .fix_advice(format!("Start {proxy} {}. If it was removed, delete the rule.", passage.in_or_on()));
    finding.rules.culprit = Some(ending);
    Some(finding)
}

/// 0 stands for the packet's own port.
fn proxy_port(rule: &RuleRef) -> Option<u16> {
    let (_, options) = rule.text.rsplit_once(" -j TPROXY ")?;
    options.split(' ').skip_while(|&word| word != "--on-port").nth(1)?.parse().ok()
}
