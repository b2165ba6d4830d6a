//! The same rules as the tools print them for people and programs, which is how support bundles have them.

use anyhow::Result;
use podpath_netfilter::{Backend, Decision, Replay, Ruleset, SavedFile};
use podpath_recording::{Dump, DumpSource, Firewall};

use crate::node::TestNode;

const JSON: &str = "nft -j list ruleset";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    /// `iptables -nvL` and `nft -j`.
    Listed,
    /// iptables-nft's tables as `nft list ruleset` shows them.
    View,
}

impl Form {
    /// Of the cases that it can follow, how many must get the result that the usual dumps give.
    pub fn least_percent(self) -> usize {
        if self == Self::Listed { 95 } else { 50 }
    }

    /// nft hides some of iptables' targets, and in some versions its JSON lacks a chain's devices.
    pub fn may_give_up(self, replay: &Replay) -> bool {
        let mut blind = replay.endings.iter().filter(|ending| ending.result == Decision::Unknown);
        blind.any(|ending| {
            self == Self::View || ending.reasons.iter().any(|why| why.contains("name the devices"))
        })
    }

    /// The kernel's trace calls a table of iptables-nft so, whichever tool shows it.
    pub fn as_the_kernels(self, mut replay: Replay) -> Replay {
        for rule in replay.endings.iter_mut().filter_map(|ending| ending.rule.as_mut()) {
            if self == Self::View && rule.backend == Backend::Nftables {
                rule.backend = Backend::IptablesNft;
            }
        }
        replay
    }
}

pub fn read(node: &TestNode, dumpers: &[(DumpSource, String)], ipv6: bool) -> Result<Vec<(Form, Ruleset)>> {
    let mut commands = Vec::new();
    for (source, command) in dumpers {
        match (source, command.strip_suffix("-save -c")) {
            (DumpSource::Nftables, _) => {
                // In some versions its JSON does not say that a table is dormant.
                let says_dormant = |command| node.netns.run(command).map(|text| text.contains("dormant"));
                let is_whole = says_dormant(JSON)? == says_dormant(command)?;
                commands.push(if is_whole { JSON } else { command }.to_owned());
            }
            (_, Some(tool)) => {
                let saved = node.netns.run(command)?;
                let tables = saved.lines().filter_map(|line| line.strip_prefix('*'));
                commands.extend(tables.map(|table| format!("{tool} -t {table} -nvL")));
            }
            (_, None) => commands.push(command.clone()),
        }
    }
    let printed = commands.iter().map(|command| Ok(format!("$ {command}\n{}\n", node.netns.run(command)?)));
    let file = SavedFile { name: "the listings".into(), text: printed.collect::<Result<_>>()? };
    let mut forms = vec![(Form::Listed, Ruleset::from_saved(&[file], ipv6)?)];
    if let [_, (source @ (DumpSource::IptablesNft | DumpSource::Ip6tablesNft), _)] = dumpers {
        let view = Dump { source: DumpSource::Nftables, text: node.netns.run("nft list ruleset")?.into() };
        let firewall =
            Firewall { dumps: vec![view], unread: vec![(*source, Firewall::NOT_COLLECTED.into())] };
        forms.push((Form::View, Ruleset::from_firewall(&firewall)));
    }
    Ok(forms)
}
