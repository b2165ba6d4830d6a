//! The owner's secret, and the tables that map an answer back.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, anyhow, ensure};
use hmac::{Hmac, KeyInit, Mac};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use sha2::Sha512;

const VERSION: u32 = 1;
const SECRET_BYTES: usize = 32;
const MIN_HOST_BITS: u8 = 8;
pub const MAX_HOST_BITS: u8 = 12;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Key {
    podpath_key: u32,
    /// In hex.
    secret: String,
    /// How many of an IPv4 address's last bits stay. The first run decides.
    #[serde(default)]
    host_bits: Option<u8>,
    /// Each word of a name, with its replacement.
    #[serde(default)]
    pub(crate) words: BTreeMap<String, String>,
    /// Every other replacement, with its original.
    #[serde(default)]
    pub(crate) originals: BTreeMap<String, String>,
    /// The original networks. An address outside them did not come from the inputs.
    #[serde(default)]
    pub(crate) networks: BTreeSet<IpNet>,
}

impl Key {
    pub fn generate() -> anyhow::Result<Self> {
        let mut secret = [0; SECRET_BYTES];
        getrandom::fill(&mut secret)
            .map_err(|error| anyhow!("cannot get random bytes for a key: {error}"))?;
        Ok(Self::with_secret(secret))
    }

    fn with_secret(secret: [u8; SECRET_BYTES]) -> Self {
        let (host_bits, words, originals, networks) = Default::default();
        Self { podpath_key: VERSION, secret: hex::encode(secret), host_bits, words, originals, networks }
    }

    #[cfg(test)]
    pub(crate) fn for_tests(seed: u8) -> Self {
        Self::with_secret([seed; SECRET_BYTES])
    }

    pub fn parse(text: &str) -> anyhow::Result<Self> {
        const NO_KEY: &str = "it is not a key that `podpath redact` wrote";
        // The parser's own message may quote the file.
        let file: serde_json::Value = serde_json::from_str(text).ok().context(NO_KEY)?;
        let version = file["podpath_key"].as_u64().context(NO_KEY)?;
        ensure!(version <= VERSION.into(), "a newer podpath wrote it; use that one");
        let key = Self::deserialize(file).ok().filter(|key| {
            hex::decode(&key.secret).is_ok_and(|secret| secret.len() == SECRET_BYTES)
                && (MIN_HOST_BITS..=MAX_HOST_BITS).contains(&key.host_bits())
        });
        key.context("the key is damaged")
    }

    pub fn to_json(&self) -> serde_json::Result<String> {
        serde_json::to_string_pretty(self)
    }

    pub(crate) fn host_bits(&self) -> u8 {
        self.host_bits.unwrap_or(MIN_HOST_BITS)
    }

    pub(crate) fn settle_host_bits(&mut self, wanted: u8) {
        self.host_bits.get_or_insert(wanted.clamp(MIN_HOST_BITS, MAX_HOST_BITS));
    }

    /// Hashes for different purposes have nothing in common.
    pub(crate) fn hash(&self, purpose: &str, input: &[u8]) -> [u8; 64] {
        let hmac = Hmac::<Sha512>::new_from_slice(self.secret.as_bytes()).expect("HMAC takes any key");
        hmac.chain_update(purpose).chain_update([0]).chain_update(input).finalize().into_bytes().into()
    }

    /// A hash in letters and digits. It has no vowel after its `x`, so it spells no word.
    pub(crate) fn tag(&self, text: &str, length: usize) -> String {
        const ALPHABET: &[u8] = b"0123456789bcdfghjkmnpqrstvwxz";
        let hash = self.hash("tag", text.as_bytes());
        let characters =
            hash.into_iter().map(|byte| char::from(ALPHABET[usize::from(byte) % ALPHABET.len()]));
        ['x'].into_iter().chain(characters).take(length).collect()
    }

    /// Returns the replacement.
    pub(crate) fn remember(&mut self, replacement: String, original: &str) -> String {
        if replacement != original && !self.originals.contains_key(&replacement) {
            self.originals.insert(replacement.clone(), original.to_owned());
        }
        replacement
    }
}
