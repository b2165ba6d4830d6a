//! Searches a result for what the originals had. It knows nothing of how `redact` works: the originals are all words
//! and addresses in `inspect`'s output and in the other files, less `public.txt`.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::sync::LazyLock;

use ipnet::IpNet;
use regex::bytes::Regex;

use crate::{Site, files_in, fixture, podpath};

/// The words of file formats, the kernel, the rule tools and Kubernetes, and the addresses that are the same everywhere.
static PUBLIC: LazyLock<HashSet<&str>> =
    LazyLock::new(|| include_str!("public.txt").split_whitespace().collect());
/// How the kernel's counters are named.
const COUNTERS: [&str; 5] = ["Icmp", "Ip6", "Ip", "Tcp", "Udp"];
const EVENT: u8 = 2;

#[derive(Default)]
pub struct Originals {
    /// Words, whole names and MACs.
    texts: HashSet<String>,
    addresses: HashSet<IpAddr>,
}

fn is_public_address(address: IpAddr) -> bool {
    static NETS: LazyLock<Vec<IpNet>> =
        LazyLock::new(|| PUBLIC.iter().filter_map(|it| it.parse().ok()).collect());
    NETS.iter().any(|net| net.contains(&address))
}

/// The distinct runs of bytes that belong together.
fn runs(bytes: &[u8], belongs: impl Fn(u8) -> bool) -> HashSet<&str> {
    let runs: HashSet<&[u8]> = bytes.split(|&byte| !belongs(byte)).filter(|run| run.len() > 1).collect();
    runs.into_iter().filter_map(|run| str::from_utf8(run).ok()).collect()
}

impl Originals {
    pub fn of(folder: &Path) -> Self {
        let mut originals = Self::default();
        for file in files_in(folder).iter().filter(|file| !file.ends_with("expected.json")) {
            let text = match file.extension().is_some_and(|it| it == "podpath") {
                true => podpath!("inspect", file).stdout.replace("\\n", " ").replace("\\t", " "),
                false => fs::read_to_string(file).unwrap(),
            };
            originals.add(text.as_bytes());
        }
        let is_public = |text: &str| {
            let is_number = text.starts_with("0x")
                || !text.contains(|it: char| it.is_ascii_alphabetic() && !"TZ".contains(it));
            let is_counter = COUNTERS.iter().any(|start| text.starts_with(start));
            PUBLIC.contains(text) || is_counter || (is_number && text.len() != "00:00:00:00:00:00".len())
        };
        originals.texts.retain(|text| !is_public(text));
        originals.addresses.retain(|&address| !is_public_address(address));
        originals
    }

    fn add(&mut self, bytes: &[u8]) {
        // A namespace may be called `data`, which is a public word too.
        static NAME: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#"(?-u)name(?:space)?"?: ?"?([a-z][a-z0-9.-]*)["\n]"#).unwrap());
        self.texts.extend(NAME.captures_iter(bytes).map(|found| format!("name={}", found[1].escape_ascii())));
        for run in runs(bytes, |byte| byte.is_ascii_alphanumeric() || b"-.:".contains(&byte)) {
            let whole = [run, run.trim_end_matches('.')].into_iter().chain(run.split([':', '-']));
            let addresses: Vec<IpAddr> = whole.filter_map(|text| text.parse().ok()).collect();
            if run.len() == 17 && run.matches(':').count() == 5 {
                self.texts.insert(run.to_owned());
            } else if !addresses.iter().any(IpAddr::is_ipv6) {
                // `node-a` and `server-1` are made of public words.
                let is_numbered = |name: &&str| {
                    name.rsplit_once('-').is_some_and(|(start, end)| start.len() > 1 && end.len() == 1)
                };
                self.texts.extend(run.split(['.', ':']).filter(is_numbered).map(str::to_owned));
                self.texts
                    .extend(run.split(['-', '.', ':']).filter(|word| word.len() > 2).map(str::to_owned));
            }
            self.addresses.extend(addresses);
        }
    }

    /// In the files' names, their text and their decompressed bytes.
    pub fn found_in(&self, folder: &Path) -> BTreeSet<String> {
        let (mut result, mut found) = (Self::default(), BTreeSet::new());
        for file in files_in(folder) {
            result.add(file.file_stem().unwrap().as_encoded_bytes());
            let bytes = fs::read(&file).unwrap();
            let Ok(records) = zstd::decode_all(bytes.as_slice()) else {
                result.add(&bytes);
                continue;
            };
            let (mut rest, mut text) = (&records[12..], Vec::new());
            while let Some((&[tag, a, b, c, d], after)) = rest.split_first_chunk() {
                let body;
                (body, rest) = after.split_at(u32::from_le_bytes([a, b, c, d]) as usize);
                match tag {
                    EVENT => found.extend(self.addresses_in(body).map(|it| format!("{it}, as bytes,"))),
                    _ => text.extend_from_slice(body),
                }
            }
            result.add(&text);
        }
        found.extend(self.texts.intersection(&result.texts).cloned());
        found.extend(self.addresses.intersection(&result.addresses).map(IpAddr::to_string));
        found
    }

    fn addresses_in(&self, bytes: &[u8]) -> impl Iterator<Item = IpAddr> {
        // Zeros and small numbers are everywhere in an event.
        let ipv4 =
            bytes.array_windows::<4>().filter(|it| it[0] >= 10 && it[3] != 0).map(|&it| IpAddr::from(it));
        let ipv6 = bytes
            .array_windows::<16>()
            .filter(|it| matches!(it[0], 0x20 | 0xfd | 0xfe))
            .map(|&it| IpAddr::from(it));
        ipv4.chain(ipv6).filter(|address| self.addresses.contains(address))
    }
}

#[test]
fn the_search_finds_each_kind_of_original() {
    let case = fixture("golden/felix-3.32-nft-ipv6-incident");
    let found = Originals::of(&case).found_in(&case);
    for original in ["server-1", "shop", "172.31.1.10", "fd00:1f:1::a, as bytes,", "name=db-0"] {
        assert!(found.contains(original), "{original} is not among {found:?}");
    }
    assert!(
        found.iter().any(|it| it.matches(':').count() == 5 && it.len() == 17),
        "no MAC is among {found:?}"
    );
}

#[test]
fn both_format_versions_and_every_kind_of_record_lose_their_names() {
    let site = Site::new();
    site.file("records/all.podpath", fs::read(fixture("released/every-record.podpath")).unwrap());
    for (number, original) in [fixture("v1"), fixture("v2"), site.path("records")].iter().enumerate() {
        let redacted = site.redact(&[original], &number.to_string());
        assert_eq!(Originals::of(original).found_in(&redacted), BTreeSet::new());
        let records = |folder: &Path| {
            let recordings = files_in(folder).into_iter().filter(|file| !file.ends_with("objects.json"));
            recordings.map(|file| podpath!("inspect", file).stdout.lines().count()).sum::<usize>()
        };
        assert_eq!(records(&redacted), records(original));
    }
}
