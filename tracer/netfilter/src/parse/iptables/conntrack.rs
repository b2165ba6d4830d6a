//! The `conntrack` match, whose options count only for a packet with an entry.

use super::matches::{flags, ports, unread};
use super::options::Opt;
use super::rule::{address, protocol};
use crate::op::{Field, Match, Side, ct_status};
use crate::parse::values::{CT_STATES, Names, named};

const TRANSLATIONS: Names = &[("SNAT", ct_status::SNAT), ("DNAT", ct_status::DNAT)];

const STATUSES: Names = &[
    ("NONE", 0),
    ("EXPECTED", ct_status::EXPECTED),
    ("SEEN_REPLY", ct_status::SEEN_REPLY),
    ("ASSURED", ct_status::ASSURED),
    ("CONFIRMED", ct_status::CONFIRMED),
];

pub fn conntrack(options: &[&Opt<'_>]) -> Vec<Match> {
    let (states, others): (Vec<&Opt<'_>>, Vec<_>) =
        options.iter().partition(|option| option.name == "--ctstate");
    let read =
        |option: &Opt<'_>| one(option).map_or_else(|| unread(option), |test| test.negated_if(option.negated));
    let mut tests: Vec<Match> = states.into_iter().map(read).collect();
    if !others.is_empty() {
        let others = Match::All(others.into_iter().map(read).collect());
        // Without an entry, the kernel tests only the state, if the rule names one.
        tests.push(match tests.is_empty() {
            true => Match::All([Match::tracked(), others].into()),
            false => Match::Any([Match::tracked().negated_if(true), others].into()),
        });
    }
    tests
}

pub fn state(list: &str) -> Option<Match> {
    let (mut states, mut statuses) = (0, 0);
    for word in list.split(',') {
        match named(CT_STATES, word) {
            Some(bit) => states |= bit,
            None => statuses |= named(TRANSLATIONS, word)?,
        }
    }
    let by_state = Match::any_bit(Field::CtState, states);
    Some(if statuses == 0 {
        by_state
    } else {
        Match::Any([by_state, Match::any_bit(Field::CtStatus, statuses)].into())
    })
}

fn one(option: &Opt<'_>) -> Option<Match> {
    let argument = option.argument()?;
    let reply = option.name.starts_with("--ctrepl");
    let side = if option.name.contains("src") { Side::Source } else { Side::Destination };
    match option.name {
        "--ctstate" => state(argument),
        "--ctstatus" => Some(Match::any_bit(Field::CtStatus, flags(STATUSES, argument)?)),
        "--ctproto" => protocol(argument),
        "--ctdir" => {
            Some(Match::equals(Field::CtDirection, named(&[("ORIGINAL", 0), ("REPLY", 1)], argument)?))
        }
        "--ctorigsrc" | "--ctorigdst" | "--ctreplsrc" | "--ctrepldst" => {
            address(Field::CtAddress { reply, side }, argument)
        }
        "--ctorigsrcport" | "--ctorigdstport" | "--ctreplsrcport" | "--ctrepldstport" => {
            ports(Field::CtPort { reply, side }, argument)
        }
        _ => None,
    }
}
