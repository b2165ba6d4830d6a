//! The targets. One that is not listed here, and is no chain, may do anything.

use super::Listing;
use super::matches::value_and_mask;
use super::options::Opt;
use crate::RejectWith;
use crate::bits::Span;
use crate::op::{Expr, Field, Match, NatTo, Op, Operator, Register, Verdict};
use crate::parse::lines::excerpt;
use crate::parse::values::{self, DSCP_CLASSES, number, number_or};

/// They let the packet go on, and change nothing that a match can see.
const NO_EFFECT: [&str; 15] = [
    "LOG",
    "NFLOG",
    "ULOG",
    "AUDIT",
    "TRACE",
    "LED",
    "IDLETIMER",
    "RATEEST",
    "CHECKSUM",
    "CLASSIFY",
    "SECMARK",
    "CONNSECMARK",
    "TCPMSS",
    "TCPOPTSTRIP",
    "TEE",
];

const WORD: u128 = u32::MAX as u128;

struct Options<'a, 'l>(&'a [&'a Opt<'l>]);

impl<'a> Options<'a, '_> {
    fn has(&self, name: &str) -> bool {
        self.0.iter().any(|option| option.name == name)
    }

    fn get(&self, names: &[&str]) -> Option<&'a str> {
        self.0.iter().find(|option| names.contains(&option.name))?.argument()
    }

    /// The one option and its argument.
    fn only(&self) -> Option<(&'a str, &'a str)> {
        match self.0 {
            [only] => Some((only.name, only.argument()?)),
            _ => None,
        }
    }
}

pub fn target(listing: &mut Listing, name: &str, options: &[&Opt<'_>]) -> Vec<Op> {
    if name == "SET" {
        listing
            .written_sets
            .extend(options.iter().filter_map(|option| option.arguments.first()).map(|set| set.to_string()));
    }
    let is_chain = listing.table.chain(name).is_some();
    match (!is_chain).then(|| extension(name, &Options(options))).flatten() {
        Some(ops) => ops,
        None if options.is_empty() => vec![Op::Verdict(Verdict::Jump(listing.table.chain_id(name)))],
        None => vec![Op::Opaque(
            format!("podpath does not understand the target {} with these options", excerpt(name)).into(),
        )],
    }
}

fn extension(name: &str, options: &Options<'_, '_>) -> Option<Vec<Op>> {
    let unknown = |why: &'static str| Expr::Unknown(why.into());
    Some(vec![match name {
        "ACCEPT" | "DROP" | "RETURN" if !options.0.is_empty() => return None,
        "ACCEPT" => Op::Verdict(Verdict::Accept),
        "DROP" => Op::Verdict(Verdict::Drop),
        "RETURN" => Op::Verdict(Verdict::Return),
        "REJECT" => Op::Verdict(Verdict::Reject(reject_with(options.get(&["--reject-with"])))),
        "MARK" => Op::Set(Register::Mark, marked(Field::Mark, options.only()?)?),
        "HMARK" => Op::Set(Register::Mark, unknown("the mark is a hash")),
        "CONNMARK" if options.has("--restore-mark") => {
            return Some(vec![Op::Match(Match::tracked()), connection_mark(options)?]);
        }
        "CONNMARK" => connection_mark(options)?,
        "NOTRACK" => Op::Notrack,
        "CT" if options.has("--notrack") => Op::Notrack,
        "CT" => return Some(Vec::new()),
        "SET" if !options.has("--map-set") => return Some(Vec::new()),
        "DNAT" => Op::Nat(fixed(options.get(&["--to-destination", "--to"])?, options)?.into()),
        "SNAT" => Op::Nat(fixed(options.get(&["--to-source", "--to"])?, options)?.into()),
        "MASQUERADE" | "REDIRECT" => Op::Nat(own(options)?.into()),
        "NETMAP" => Op::Nat(NatTo::Prefix(values::addresses(options.get(&["--to"])?)?).into()),
        "TTL" | "HL" => match options.get(&["--ttl-set", "--hl-set"]) {
            Some(word) => Op::Set(Register::Ttl, Expr::Const(number(word)?)),
            None => Op::Set(Register::Ttl, unknown("a rule changed the TTL")),
        },
        "TOS" => Op::Set(Register::Tos, xmark(Field::Tos, value_and_mask(options.get(&["--set-tos"])?)?)),
        "DSCP" => Op::Set(
            Register::Tos,
            xmark(Field::Tos, (number_or(DSCP_CLASSES, options.only()?.1)? << 2, 0xfc)),
        ),
        "NFQUEUE" | "QUEUE" => Op::Queue,
        "TPROXY" | "SYNPROXY" => Op::Opaque("a proxy takes the packet".into()),
        _ if NO_EFFECT.contains(&name) => return Some(Vec::new()),
        _ => return None,
    }])
}

fn reject_with(word: Option<&str>) -> RejectWith {
    match word.unwrap_or("icmp-port-unreachable") {
        "tcp-reset" | "tcp-rst" => RejectWith::TcpReset,
        "icmp-port-unreachable" | "icmp6-port-unreachable" => RejectWith::PortUnreachable,
        "icmp-host-unreachable" | "icmp6-addr-unreachable" => RejectWith::HostUnreachable,
        "icmp-net-unreachable" | "icmp6-no-route" => RejectWith::NetUnreachable,
        word if word.ends_with("-prohibited") => RejectWith::Prohibited,
        _ => RejectWith::OtherIcmp,
    }
}

/// Clears the mask's bits, and then flips the value's.
fn xmark(field: Field, (value, mask): (u128, u128)) -> Expr {
    Expr::from(field).with(Operator::And, !mask & WORD).with(Operator::Xor, value)
}

fn marked(field: Field, (option, word): (&str, &str)) -> Option<Expr> {
    let (value, mask) = value_and_mask(word)?;
    let change = match option {
        "--set-xmark" => (value, mask),
        "--set-mark" => (value, mask | value),
        "--and-mark" => (0, !value),
        "--or-mark" => (value, value),
        "--xor-mark" => (value, 0),
        _ => return None,
    };
    Some(xmark(field, change))
}

fn connection_mark(options: &Options<'_, '_>) -> Option<Op> {
    let mask = |name| options.get(&[name, "--mask"]).map_or(Some(WORD), number);
    let (packet, connection) = ((Field::Mark, mask("--nfmask")?), (Field::CtMark, mask("--ctmask")?));
    let copy = |(to, cleared): (Field, u128), (from, taken): (Field, u128)| {
        Expr::from(to)
            .with(Operator::And, !cleared & WORD)
            .combine(Operator::Xor, Expr::from(from).with(Operator::And, taken))
    };
    Some(match () {
        _ if options.has("--left-shift-mark") || options.has("--right-shift-mark") => return None,
        _ if options.has("--save-mark") => Op::Set(Register::CtMark, copy(connection, packet)),
        _ if options.has("--restore-mark") => Op::Set(Register::Mark, copy(packet, connection)),
        _ => Op::Set(Register::CtMark, marked(Field::CtMark, options.only()?)?),
    })
}

fn random_port(options: &Options<'_, '_>) -> Option<Span> {
    (options.has("--random") || options.has("--random-fully")).then_some(Span::PORTS)
}

fn fixed(word: &str, options: &Options<'_, '_>) -> Option<NatTo> {
    let (address, port) = values::translation(word)?;
    // The kernel keeps a destination port, whatever the flags.
    let is_source = options.has("--to-source");
    Some(NatTo::Fixed { address, port: port.or(random_port(options).filter(|_| is_source)) })
}

fn own(options: &Options<'_, '_>) -> Option<NatTo> {
    let port = match options.get(&["--to-ports", "--to-port"]) {
        Some(word) => Some(values::range(word, '-', values::port)?),
        None => random_port(options),
    };
    Some(NatTo::Own { port })
}
