//! Keeps the files of any number of bundles that podpath reads, and sorts them by host.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use podpath_netfilter::decode;

use crate::archive::Visitor;
use crate::layout::{Collector, Content, Member};
use crate::node::{Identity, Node};
use crate::output::Outputs;
use crate::{listed_names, transcript};

const MAX_FILE: u64 = 256 << 20;
/// The files that are kept may take this much whatever the size of their archives,
const ALWAYS_KEPT: u64 = 64 << 20;
/// and so many times that size more,
const MAX_RATIO: u64 = 100;
/// and never more than this.
const MAX_KEPT: u64 = 1 << 30;
/// Hosts are compared with each other.
const MAX_HOSTS: usize = 2000;

#[derive(Default)]
pub struct Bundles {
    /// In the order in which they came.
    hosts: Vec<Host>,
    contents: Contents,
    kept: u64,
    /// The sizes of the files on disk that they are from.
    stored: BTreeSet<u64>,
}

#[derive(Default)]
pub struct Contents {
    pub nodes: Vec<Node>,
    /// Each file's name and text. Any may be only an error message.
    pub objects: Vec<(String, String)>,
    /// What has an address, as in `pod kube-system/coredns-x2x`.
    pub names: BTreeMap<IpAddr, String>,
    pub warnings: Vec<String>,
}

#[derive(Default)]
struct Host {
    root: String,
    collectors: BTreeSet<Collector>,
    outputs: Outputs,
}

impl Visitor for Bundles {
    fn wants(&self, path: &str) -> bool {
        Member::of(path).is_some()
    }

    fn visit(&mut self, path: &str, size: u64, stored: u64, content: &mut dyn Read) -> Result<()> {
        let Some(Member { content: kind, collector, root }) = Member::of(path) else { return Ok(()) };
        self.make_room(path, size, stored)?;
        let mut bytes = Vec::new();
        content.take(size).read_to_end(&mut bytes).with_context(|| format!("cannot read {path}"))?;
        let (is_cut, text) = ((bytes.len() as u64) < size, decode(&bytes));
        drop(bytes);
        match kind {
            Content::Transcript => self.host(root, collector)?.extend(transcript::outputs(&text, is_cut)),
            _ if is_cut => {}
            Content::Output(output) => drop(self.host(root, collector)?.insert(output, text)),
            Content::Objects => self.contents.objects.push((path.to_owned(), text)),
            Content::PodTable => self.contents.names.extend(listed_names::of_pods(&text)),
            Content::ServiceTable => self.contents.names.extend(listed_names::of_services(&text)),
        }
        Ok(())
    }
}

impl Bundles {
    /// Takes a file that has commands and their outputs, whatever its name.
    pub fn add_transcript(&mut self, name: &str, text: &str) -> Result<()> {
        self.host(name, Some(Collector::Shell))?.extend(transcript::outputs(text, false));
        Ok(())
    }

    fn make_room(&mut self, path: &str, size: u64, stored: u64) -> Result<()> {
        ensure!(
            size <= MAX_FILE,
            "{path} is larger than {}, the most that podpath reads",
            ByteSize(MAX_FILE)
        );
        self.stored.insert(stored);
        self.kept += size;
        let limit = (ALWAYS_KEPT + self.stored.iter().sum::<u64>().saturating_mul(MAX_RATIO)).min(MAX_KEPT);
        ensure!(
            self.kept <= limit,
            "with {path}, the rules, routes and objects take more than {}, the most that podpath reads from files of \
             this size. Unpack the archive, and give the folders of fewer nodes",
            ByteSize(limit)
        );
        Ok(())
    }

    fn host(&mut self, root: &str, collector: Option<Collector>) -> Result<&mut Outputs> {
        let place = self.hosts.iter().rposition(|host| host.root == root).unwrap_or(self.hosts.len());
        if place == self.hosts.len() {
            ensure!(
                place < MAX_HOSTS,
                "it has the files of more than {MAX_HOSTS} hosts; give fewer at a time"
            );
            self.hosts.push(Host { root: root.to_owned(), ..Host::default() });
        }
        self.hosts[place].collectors.extend(collector);
        Ok(&mut self.hosts[place].outputs)
    }

    pub fn finish(mut self) -> Result<Contents> {
        let mut machines: Vec<(Identity, Host)> = Vec::new();
        for host in self.hosts.into_iter().filter(|host| !host.collectors.is_empty()) {
            let identity = Identity::of(&host.outputs, &host.root, &host.collectors)?;
            let is_same = |(known, other): &&mut (Identity, Host)| {
                known.is_same_machine(&identity, other.collectors.is_disjoint(&host.collectors))
            };
            let Some((known, other)) = machines.iter_mut().find(is_same) else {
                machines.push((identity, host));
                continue;
            };
            known.complete(identity);
            if !other.collectors.is_disjoint(&host.collectors) {
                let (earlier, later) = (&other.root, &host.root);
                let warning = format!(
                    "{earlier} and {later} are of one node. Where both have a file, the second's is used."
                );
                self.contents.warnings.push(warning);
            }
            other.collectors.extend(host.collectors);
            // An error message must not take the place of what another collector could read.
            let usable = host.outputs.into_iter().filter(|(output, text)| Node::can_use(output, text));
            other.outputs.extend(usable);
        }
        let nodes = machines.into_iter().filter_map(|(identity, host)| Node::read(identity, host.outputs));
        self.contents.nodes = nodes.collect();
        Ok(self.contents)
    }
}
