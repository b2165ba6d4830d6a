//! Goes past the rules of a long chain that are for other destinations, as nearly all of `KUBE-SERVICES` are.

use super::packet::Pool;
use crate::op::{Expr, Field, Match, Op, Side};
use crate::{Chain, Rule};

const LONG_CHAIN: usize = 32;

#[derive(Clone, Debug)]
pub struct Shortcuts {
    /// The rules that begin by testing for one destination address: that address and the rule's index, sorted.
    by_destination: Vec<(u128, usize)>,
    others: Vec<usize>,
}

impl Shortcuts {
    fn of(rules: &[Rule]) -> Self {
        let (mut by_destination, mut others) = (Vec::new(), Vec::new());
        for (index, rule) in rules.iter().enumerate() {
            match only_destination(rule) {
                Some(address) => by_destination.push((address, index)),
                None => others.push(index),
            }
        }
        by_destination.sort_unstable();
        Self { by_destination, others }
    }

    fn next(&self, destination: u128, from: usize) -> Option<usize> {
        let own =
            self.by_destination.get(self.by_destination.partition_point(|&rule| rule < (destination, from)));
        let own = own.filter(|&&(address, _)| address == destination).map(|&(_, index)| index);
        let other = self.others.get(self.others.partition_point(|&index| index < from));
        own.into_iter().chain(other.copied()).min()
    }
}

fn only_destination(rule: &Rule) -> Option<u128> {
    let mut leading =
        rule.ops.iter().map_while(|op| if let Op::Match(test) = op { Some(test) } else { None });
    leading.find_map(|test| match test {
        Match::Within(Expr::Field(Field::Address(Side::Destination)), spans) => match **spans {
            [span] if span.low == span.high => Some(span.low),
            _ => None,
        },
        _ => None,
    })
}

impl Chain {
    /// The first rule from this index on that any of the walkers may match.
    pub(super) fn next_rule(&self, from: usize, walkers: &Pool) -> Option<(usize, &Rule)> {
        let for_walker =
            |destination: Option<u128>| match destination.filter(|_| self.rules.len() >= LONG_CHAIN) {
                Some(address) => {
                    self.shortcuts.get_or_init(|| Shortcuts::of(&self.rules).into()).next(address, from)
                }
                None => Some(from),
            };
        let index =
            walkers.0.iter().filter_map(|it| for_walker(it.packet.destination.address.exact())).min()?;
        Some((index, self.rules.get(index)?))
    }
}

#[cfg(test)]
mod tests {
    use podpath_recording::{Dump, DumpSource, Firewall, Proto, Tuple};

    use crate::{Query, Ruleset, Way};

    #[test]
    fn the_first_matching_rule_of_a_long_chain_decides() {
        let rule = |number: u8| match number {
            40 => "-A INPUT -p tcp --dport 81 -j DROP\n".to_owned(),
            60 => "-A INPUT ! -d 10.0.0.5/32 -p tcp --dport 82 -j DROP\n".to_owned(),
            _ => format!(
                "-A INPUT -p tcp -d 10.0.0.{}/32 --dport {} -j DROP\n",
                number % 50,
                80 + number / 50 * 2
            ),
        };
        let text =
            format!("*filter\n:INPUT ACCEPT\n{}COMMIT\n", (1..100).map(rule).collect::<String>()).into();
        let dumps = vec![Dump { source: DumpSource::IptablesNft, text }];
        let rules = Ruleset::from_firewall(&Firewall { dumps, unread: Vec::new() });
        for (host, dport, index) in [
            (1, 80, Some(1)),
            (49, 80, Some(49)),
            (49, 81, Some(40)),
            (5, 82, Some(55)),
            (20, 82, Some(60)),
            (99, 80, None),
        ] {
            let tuple = Tuple {
                proto: Proto::TCP,
                src: [1, 1, 1, 1].into(),
                sport: 1,
                dst: [10, 0, 0, host].into(),
                dport,
            };
            let replay = rules.replay(&Query::new(tuple, Way::ToNode));
            assert_eq!(replay.certain().unwrap().rule.as_ref().unwrap().index, index, "{host} {dport}");
        }
    }
}
