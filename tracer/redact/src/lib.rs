//! Replaces the names and addresses in records, Kubernetes objects and a check's log. `docs/redact.md` says what is
//! replaced, removed and kept.
//!
//! All inputs are read twice. A [`Survey`] learns their names, because a name's replacement depends on the others.
//! Then a [`Redactor`] rewrites them. Text is copied only if a vocabulary has it, and every record is taken apart
//! field by field, so that a new field does not compile until it is handled here.

mod addresses;
mod check_log;
mod devices;
mod key;
mod names;
mod objects;
mod packet;
mod prose;
mod records;
mod restore;
mod rules;
mod vocabulary;
mod words;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use podpath_analysis::diagnose::check::Log;
use podpath_recording::{Header, Record};
use serde_json::Value;

pub use key::Key;
pub use restore::restore;

/// The first pass over the inputs.
pub struct Survey {
    key: Key,
    /// Its output is discarded. What it notes on the way is the result.
    rehearsal: Redactor,
}

/// The second pass.
pub struct Redactor {
    key: Key,
    surveyed: Surveyed,
    cache: Cache,
    /// The matches in rules that became undecided, each as the rule had it.
    undecided: BTreeSet<String>,
}

#[derive(Default)]
struct Surveyed {
    /// The words of names that the key lacks.
    new_words: BTreeSet<String>,
    /// The whole names of nodes and objects.
    names: HashSet<String>,
    /// By the label's key.
    label_values: BTreeMap<String, BTreeSet<String>>,
    /// What the policies' chains may be named after, by the start of its hash.
    chain_ids: HashMap<String, String>,
    /// The policies that a rule's comment names.
    commented: HashSet<String>,
    /// The most host bits of a node's IPv4 range whose network address is in use.
    host_bits: u8,
}

#[derive(Default)]
struct Cache {
    /// By the address without its host bits.
    networks: HashMap<std::net::IpAddr, u128>,
    devices: HashMap<String, String>,
    chains: HashMap<String, String>,
    comments: HashMap<String, String>,
}

impl Survey {
    pub fn new(key: Key) -> Self {
        Self { rehearsal: Redactor::new(key.clone(), Surveyed::default()), key }
    }

    pub fn header(&mut self, header: &Header) {
        self.rehearsal.header(header);
    }

    pub fn record(&mut self, record: &Record) {
        // An event has no name in it.
        if !matches!(record, Record::Event(_)) {
            self.rehearsal.record(record);
        }
    }

    pub fn object(&mut self, manifest: &Value) {
        self.rehearsal.survey_object(manifest);
        self.rehearsal.object(manifest);
    }

    pub fn log(&mut self, log: &Log) {
        self.rehearsal.log(log);
    }

    pub fn finish(self) -> anyhow::Result<Redactor> {
        let Self { mut key, rehearsal: Redactor { mut surveyed, .. } } = self;
        key.add_words(std::mem::take(&mut surveyed.new_words))?;
        key.settle_host_bits(surveyed.host_bits);
        Ok(Redactor::new(key, surveyed))
    }
}

impl Redactor {
    fn new(key: Key, surveyed: Surveyed) -> Self {
        Self { key, surveyed, cache: Cache::default(), undecided: BTreeSet::new() }
    }

    /// The key with all that it has learnt, and what the result lacks, a sentence each. They are for the owner, and
    /// may have original addresses in them.
    pub fn finish(self) -> (Key, Vec<String>) {
        let mut warnings = Vec::new();
        if !self.undecided.is_empty() {
            warnings.push(format!(
                "the replaced addresses can't express {}, so those matches in the rules are undecided",
                podpath_analysis::prose::list(&Vec::from_iter(self.undecided), 3)
            ));
        }
        if self.surveyed.host_bits > self.key.host_bits() {
            warnings.push(format!(
                "a node's pod range is wider than /{}, the widest whose first address this key keeps first, so its \
                 tunnel address may look wrong; a new key fits ranges up to /{}",
                32 - self.key.host_bits(),
                32 - key::MAX_HOST_BITS
            ));
        }
        (self.key, warnings)
    }
}

/// A redactor that has surveyed what `work` does.
#[cfg(test)]
fn after_survey(work: impl Fn(&mut Redactor)) -> Redactor {
    let mut survey = Survey::new(Key::for_tests(7));
    work(&mut survey.rehearsal);
    survey.finish().unwrap()
}
