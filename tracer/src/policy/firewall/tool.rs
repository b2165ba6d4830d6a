//! Which tool owns a rule. firewalld and ufw rewrite their rules, so a change must go through them.

use super::commands::{self, Hole, Target};
use crate::netfilter::{Action, Backend, HookPoint, RuleRef};
use crate::policy::Scene;

pub enum Tool<'a> {
    /// A rich rule of a zone or a policy, `ahead` of that one's own denials.
    Firewalld {
        target: Target<'a>,
        ahead: bool,
    },
    /// A zone's rules don't apply to what the node forwards.
    FirewalldForwarding,
    Ufw {
        hook: HookPoint,
        ahead: bool,
    },
    /// iptables or nft, with the name of what wrote the rule, if that has no command for it.
    Bare(Option<&'static str>),
}

impl<'a> Tool<'a> {
    pub fn owning(scene: &Scene<'a>, rule: &'a RuleRef) -> Self {
        let entered: Vec<&str> = (scene.steps_beside(rule))
            .filter_map(|step| match &step.action {
                Action::Jump(chain) | Action::Goto(chain) => Some(chain.as_str()),
                _ => None,
            })
            .collect();
        Self::firewalld(rule, &entered)
            .or_else(|| Self::ufw(scene, rule, &entered))
            .unwrap_or(Self::Bare(None))
    }

    fn firewalld(rule: &'a RuleRef, entered: &[&'a str]) -> Option<Self> {
        let in_iptables = rule.backend != Backend::Nftables
            && entered
                .iter()
                .any(|chain| matches!(*chain, "INPUT_ZONES" | "FORWARD_ZONES" | "FORWARD_IN_ZONES"));
        if rule.table != "firewalld" && !in_iptables {
            return None;
        }
        let ahead = rule.chain.ends_with("_deny") || rule.chain.ends_with("_pre");
        let zone =
            entered.iter().find_map(|chain| zone_of(chain).filter(|zone| !zone.starts_with("policy_")));
        let policy = zone_of(&rule.chain).and_then(|zone| zone.strip_prefix("policy_"));
        Some(match (policy, rule.hook) {
            (Some(policy), _) => Self::Firewalld { target: Target::Policy(policy), ahead },
            (None, Some(HookPoint::Input)) => Self::Firewalld { target: Target::Zone(zone), ahead },
            (None, Some(HookPoint::Forward)) => Self::FirewalldForwarding,
            _ => Self::Bare(Some("firewalld")),
        })
    }

    fn ufw(scene: &Scene<'_>, rule: &RuleRef, entered: &[&str]) -> Option<Self> {
        let part =
            |chain: &'_ str| chain.strip_prefix("ufw-").or(chain.strip_prefix("ufw6-")).map(str::to_owned);
        let own = part(&rule.chain);
        if own.is_none() && (rule.index.is_some() || !entered.iter().any(|chain| part(chain).is_some())) {
            return None;
        }
        // What before.rules drops never reaches the user's rules, and those know only TCP and UDP.
        let early = own.as_deref().is_some_and(|own| own.starts_with("before") || own == "not-local");
        let has_port =
            matches!(scene.seen().proto, crate::recording::Proto::TCP | crate::recording::Proto::UDP);
        Some(match rule.hook.filter(|_| has_port && !early) {
            Some(hook) => Self::Ufw { hook, ahead: own.is_some_and(|own| own.starts_with("user")) },
            None => Self::Bare(Some("ufw")),
        })
    }

    pub fn name(&self) -> Option<&'static str> {
        match self {
            Self::Firewalld { .. } | Self::FirewalldForwarding => Some("firewalld"),
            Self::Ufw { .. } => Some("ufw"),
            Self::Bare(name) => *name,
        }
    }

    /// None where a name from the node can't be put in a command safely.
    pub fn command(&self, scene: &Scene<'_>, rule: &RuleRef) -> Option<String> {
        let hole = Hole::new(scene);
        let words = match *self {
            Self::Firewalld { target, ahead } => commands::firewalld(&hole, target, ahead),
            Self::FirewalldForwarding => commands::firewalld_trust(&hole),
            Self::Ufw { hook, ahead } => commands::ufw(&hole, hook, ahead),
            Self::Bare(_) if rule.backend == Backend::Nftables => commands::nft(&hole, rule)?,
            Self::Bare(_) => commands::iptables(&hole, rule),
        };
        let printable = !words.iter().any(|word| word.contains(char::is_control));
        shlex::try_join(words.iter().map(String::as_str)).ok().filter(|_| printable)
    }

    /// What the command does not do.
    pub fn caveat(&self, scene: &Scene<'_>) -> Option<String> {
        Some(match self {
            Self::Firewalld { .. } => "To keep it, run it again with --permanent.".to_owned(),
            Self::FirewalldForwarding => format!(
                "A zone's ports don't apply to forwarded packets, so this trusts {} altogether. To keep it, run \
                 it again with --permanent.",
                scene.seen().src
            ),
            Self::Ufw { .. } => return None,
            Self::Bare(_) if scene.in_pod.is_some() => return None,
            Self::Bare(_) => {
                "It lasts until the rules are loaded again: add it to whatever writes them.".to_owned()
            }
        })
    }
}

/// The zone, or `policy_NAME`, that one of firewalld's chains belongs to.
fn zone_of(chain: &str) -> Option<&str> {
    let chain = chain.strip_prefix("filter_").unwrap_or(chain);
    let name = ["IN_", "FWD_", "OUT_"].iter().find_map(|hook| chain.strip_prefix(hook))?;
    let parts = ["_pre", "_log", "_deny", "_allow", "_post"];
    Some(parts.iter().find_map(|part| name.strip_suffix(part)).unwrap_or(name))
}
