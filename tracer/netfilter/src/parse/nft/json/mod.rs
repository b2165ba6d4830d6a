//! What `nft -j list ruleset` prints, rewritten as nft prints it without `-j`.

mod statements;

use std::fmt::{self, Write};

use foldhash::HashMap;
use serde::Deserialize;
use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::Value;

use self::statements::{expression, joined, quoted, statement};

/// Stands in the place of such a chain's first line.
pub const NO_DEVICES: &str = "no-devices";

pub fn starts(text: &str) -> bool {
    text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with("\"nftables\""))
}

/// The ruleset at the start of the text, and how many bytes its JSON takes.
pub fn rewrite(text: &str) -> serde_json::Result<(String, usize)> {
    #[derive(Deserialize)]
    struct Document {
        nftables: Tables,
    }

    let mut documents = serde_json::Deserializer::from_str(text).into_iter::<Document>();
    let tables = documents.next().transpose()?.map(|document| document.nftables).unwrap_or_default();
    Ok((tables.to_string(), documents.byte_offset()))
}

/// Named blocks, in the order in which they first came.
#[derive(Default)]
struct Blocks<T> {
    places: HashMap<String, usize>,
    all: Vec<(String, T)>,
}

impl<T: Default> Blocks<T> {
    fn body(&mut self, head: String) -> &mut T {
        let place = *self.places.entry(head.clone()).or_insert(self.all.len());
        if place == self.all.len() {
            self.all.push((head, T::default()));
        }
        &mut self.all[place].1
    }
}

/// Each object becomes text as soon as it is read, so that a large ruleset is never in memory as a tree.
#[derive(Default)]
struct Tables(Blocks<Table>);

#[derive(Default)]
struct Table {
    flags: String,
    /// Its chains and sets.
    blocks: Blocks<String>,
}

impl Tables {
    fn add(&mut self, kind: &str, object: &Value) -> fmt::Result {
        let word = |key: &str| expression(&object[key]);
        if !matches!(kind, "table" | "chain" | "rule" | "set" | "map") {
            return Ok(());
        }
        let name = word(if kind == "table" { "name" } else { "table" });
        let table = self.0.body(format!("table {} {name}", word("family")));
        match kind {
            "table" if object.get("flags").is_some() => writeln!(table.flags, "\tflags {}", word("flags")),
            "chain" => base_line(object, table.blocks.body(format!("chain {}", word("name")))),
            "rule" => writeln!(table.blocks.body(format!("chain {}", word("chain"))), "\t\t{}", rule(object)),
            "set" | "map" => set_lines(object, table.blocks.body(format!("{kind} {}", word("name")))),
            _ => Ok(()),
        }
    }
}

fn base_line(chain: &Value, body: &mut String) -> fmt::Result {
    let word = |key: &str| expression(&chain[key]);
    let devices = match (chain["hook"].as_str(), chain.get("dev")) {
        (None, _) => return Ok(()),
        // Some versions leave a chain's devices out. Then it is not known which packets meet its rules.
        (Some("ingress" | "egress"), None) => return writeln!(body, "\t\t{NO_DEVICES}"),
        (_, Some(devices)) => format!(" devices = {{ {} }}", joined(devices, ", ")),
        (_, None) => String::new(),
    };
    let (kind, hook, priority) = (word("type"), word("hook"), word("prio"));
    writeln!(body, "\t\ttype {kind} hook {hook}{devices} priority {priority}; policy {};", word("policy"))
}

fn set_lines(set: &Value, body: &mut String) -> fmt::Result {
    let data = set.get("map").map(|kind| format!(" : {}", joined(kind, " . "))).unwrap_or_default();
    match set["type"].get("typeof") {
        Some(example) => writeln!(body, "\t\ttypeof {}{data}", expression(example))?,
        None => writeln!(body, "\t\ttype {}{data}", joined(&set["type"], " . "))?,
    }
    match set.get("elem") {
        Some(elements) => {
            writeln!(body, "\t\telements = {}", statements::elements(elements, ",\n\t\t\t     "))
        }
        None => Ok(()),
    }
}

fn rule(rule: &Value) -> String {
    let all = rule["expr"].as_array().map_or(&[][..], Vec::as_slice);
    let counter = all.iter().rposition(|it| it.get("counter").is_some());
    // iptables-nft puts a rule's counter between its matches and its target.
    let words = all.iter().enumerate().map(|(place, it)| statement(it, counter > Some(place)));
    let comment = rule["comment"].as_str().map(|comment| format!("comment {}", quoted(comment)));
    words.chain(comment).collect::<Vec<_>>().join(" ")
}

impl fmt::Display for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (head, table) in &self.0.all {
            write!(f, "{head} {{\n{}", table.flags)?;
            table.blocks.all.iter().try_for_each(|(head, body)| writeln!(f, "\t{head} {{\n{body}\t}}"))?;
            writeln!(f, "}}")?;
        }
        Ok(())
    }
}

impl<'de> Deserialize<'de> for Tables {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Tables {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of nftables objects")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element::<serde_json::Map<String, Value>>()? {
            for (kind, object) in &item {
                self.add(kind, object).map_err(serde::de::Error::custom)?;
            }
        }
        Ok(self)
    }
}
