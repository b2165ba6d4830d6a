//! One `-A` line: its own matches, then each extension's, then its target.

use super::options::{self, Opt};
use super::{Listing, matches, targets};
use crate::Rule;
use crate::bits::{Span, name_value};
use crate::op::{Device, Expr, Field, Match, Op, Side, Verdict};
use crate::parse::values::{self, PROTOCOLS};

/// Adds the rule to its chain. False where the line is not a whole rule.
pub fn add(listing: &mut Listing, line: &str, mut counter: Option<u64>) -> bool {
    let Some(options) = options::split(line) else { return false };
    let Some((chain, end)) = options.first().and_then(Opt::argument).zip(options.last().map(|last| last.end))
    else {
        return false;
    };
    let mut text = line.get(..end).unwrap_or(line).to_owned();
    let mut ops = Vec::new();
    let mut comments = Vec::new();
    // An extension's options follow its name, with the rule's own anywhere among them.
    let mut extensions: Vec<(Option<&Opt<'_>>, Vec<&Opt<'_>>)> = vec![(None, Vec::new())];
    for option in options.iter().skip(1) {
        listing.ipv6 = listing.ipv6.or_else(|| tells_ip_version(option));
        match option.name {
            "-m" | "--match" | "-j" | "--jump" | "-g" | "--goto" if option.argument().is_none() => {
                return false;
            }
            "-m" | "--match" if option.argument() == Some("comment") => {}
            "-m" | "--match" | "-j" | "--jump" | "-g" | "--goto" => {
                extensions.push((Some(option), Vec::new()))
            }
            "--comment" => comments.push(option.arguments.join(" ")),
            "-c" | "--set-counters" => {
                counter = option.arguments.first().and_then(|packets| packets.parse().ok());
                let (before, after) =
                    (line.get(..option.start).unwrap_or_default(), line.get(option.end..end));
                text = format!("{}{}", before.trim_end(), after.unwrap_or_default());
            }
            "-" | "--" => return false,
            _ => match own_match(option) {
                Some(test) => ops.push(Op::Match(
                    test.map_or_else(|| matches::unread(option), |test| test.negated_if(option.negated)),
                )),
                None => extensions.last_mut().into_iter().for_each(|(_, options)| options.push(option)),
            },
        }
    }

    let (mut verdict, written_before) = (Vec::new(), listing.written_sets.len());
    for (extension, options) in &extensions {
        let (kind, name) =
            extension.map_or(("-m", ""), |option| (option.name, option.argument().unwrap_or_default()));
        match kind {
            "-m" | "--match" => ops.extend(matches::extension(name, options).into_iter().map(Op::Match)),
            "-g" | "--goto" if options.is_empty() => {
                verdict.push(Op::Verdict(Verdict::Goto(listing.table.chain_id(name))))
            }
            _ => verdict.extend(targets::target(listing, name, options)),
        }
    }
    ops.append(&mut verdict);
    let id = listing.table.chain_id(chain);
    let chain = &mut listing.table[id];
    chain.declared = true;
    chain.reaches_outside |= listing.written_sets.len() > written_before;
    comments.shrink_to_fit();
    chain.rules.push(Rule { text, comments, counter, ops: ops.into() });
    true
}

/// The outer `None`: it is an extension's option. The inner: its argument is not understood.
fn own_match(option: &Opt<'_>) -> Option<Option<Match>> {
    let argument = option.argument();
    Some(match option.name {
        "-s" | "--source" | "--src" => argument.and_then(|word| address(Field::Address(Side::Source), word)),
        "-d" | "--destination" | "--dst" => {
            argument.and_then(|word| address(Field::Address(Side::Destination), word))
        }
        "-i" | "--in-interface" => argument.map(|name| device(Device::Input, name)),
        "-o" | "--out-interface" => argument.map(|name| device(Device::Output, name)),
        "-p" | "--protocol" => argument.and_then(protocol),
        "-f" | "--fragment" => Some(Match::unusual()),
        _ => return None,
    })
}

pub fn protocol(word: &str) -> Option<Match> {
    Some(match if word == "all" { 0 } else { values::number_or(PROTOCOLS, word)? } {
        0 => Match::constant(true),
        number => Match::equals(Field::Proto, number),
    })
}

pub fn address(value: impl Into<Expr>, word: &str) -> Option<Match> {
    match (values::addresses(word), word.split_once('/')) {
        (Some(span), _) => Some(Match::within(value, span)),
        (None, Some((address, mask))) => {
            let mask = values::address(mask)?;
            Some(Match::masked(value, mask, values::address(address)? & mask))
        }
        (None, None) => None,
    }
}

fn device(device: Device, name: &str) -> Match {
    let span = name.strip_suffix('+').map_or(Span::one(name_value(name)), Span::names_from);
    Match::within(Field::Device(device), span)
}

/// Whether the option belongs to IPv6 or to IPv4, if to only one.
fn tells_ip_version(option: &Opt<'_>) -> Option<bool> {
    let argument = option.argument()?;
    match option.name {
        "-s" | "-d" => Some(argument.contains(':')),
        "--icmp-type" | "--ttl-eq" | "--ttl-gt" | "--ttl-lt" => Some(false),
        "--icmpv6-type" | "--hl-eq" | "--hl-gt" | "--hl-lt" | "--rt-type" => Some(true),
        "--reject-with" if argument.starts_with("icmp") => Some(argument.starts_with("icmp6")),
        _ => None,
    }
}
