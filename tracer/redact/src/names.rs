//! Replaces names word by word. Their punctuation stays, so a name that is made of others, such as a ReplicaSet's or
//! `TIER.POLICY`, is still made of their replacements.

use std::sync::LazyLock;

use podpath_analysis::policy::{CIS_POLICIES, changing_label_endings};
use regex::Regex;

use crate::Redactor;
use crate::vocabulary::{LABEL_DOMAINS, LABEL_NAMES, NAMES};

/// 48 bits.
const TAG_LENGTH: usize = 11;

/// Four numbers in a row are one word, so that `ip-10-0-0-1` does not show which of them it shares with another.
static WORD: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"[0-9]+(?:[-.][0-9]+){3}(?-u:\b)|[^[:punct:] ]+").expect("a valid constant")
});

fn is_separator(character: char) -> bool {
    character.is_ascii_punctuation() || character == ' '
}

/// The longest well-known name that the text begins with.
fn well_known_start(text: &str) -> Option<&'static str> {
    let is_start = |name: &&str| {
        text.strip_prefix(name).is_some_and(|rest| rest.chars().next().is_none_or(is_separator))
    };
    NAMES.iter().copied().chain(CIS_POLICIES).filter(is_start).max_by_key(|name| name.len())
}

impl Redactor {
    /// A node, a namespace or any other object, which sentences may mention too.
    pub(crate) fn object_name(&mut self, name: &str) -> String {
        if !self.surveyed.names.contains(name) {
            self.surveyed.names.insert(name.to_owned());
        }
        self.name(name)
    }

    pub(crate) fn name(&mut self, name: &str) -> String {
        self.name_keeping(name, |_| false)
    }

    /// A name in DNS, where case does not count, or an address.
    pub(crate) fn host(&mut self, host: &str) -> String {
        self.name(&host.to_ascii_lowercase())
    }

    pub(crate) fn name_keeping(&mut self, name: &str, is_kept: impl Fn(&str) -> bool) -> String {
        if let Ok(address) = name.parse() {
            return self.address(address).to_string();
        }
        let (mut replacement, mut rest) = (String::new(), name);
        while let Some(found) = WORD.find(rest) {
            replacement += &rest[..found.start()];
            rest = &rest[found.start()..];
            let kept = well_known_start(rest).or(Some(found.as_str()).filter(|word| is_kept(word)));
            match kept {
                Some(kept) => replacement += kept,
                None => replacement += &self.word(found.as_str()),
            }
            rest = &rest[kept.map_or(found.len(), str::len)..];
        }
        replacement + rest
    }

    fn word(&mut self, word: &str) -> String {
        self.key.words.get(word).cloned().unwrap_or_else(|| {
            self.surveyed.new_words.insert(word.to_owned());
            self.opaque("", word)
        })
    }

    /// For a name whose parts and order mean nothing to the diagnosis. `stem` stays in front of it.
    pub(crate) fn opaque(&mut self, stem: &str, rest: &str) -> String {
        let replacement = format!("{stem}{}", self.key.tag(rest, TAG_LENGTH));
        self.key.remember(replacement, &format!("{stem}{rest}"))
    }

    /// Stands where free text was. It has a space, so a command quotes it. Only text that is harmless between any
    /// quotes is ever put back.
    pub(crate) fn removed(&mut self, text: &str) -> String {
        let marker = format!("(removed {})", self.key.tag(text, TAG_LENGTH));
        let is_harmless = text.chars().all(|it| it.is_alphanumeric() || " -_.,:/=@+#[]".contains(it));
        if is_harmless { self.key.remember(marker, text) } else { marker }
    }

    pub(crate) fn label_key(&mut self, key: &str) -> String {
        if let Some((prefix @ ("pcns" | "pcsa"), rest)) = key.split_once('.') {
            return format!("{prefix}.{}", self.own_label_key(rest));
        }
        self.own_label_key(key)
    }

    fn own_label_key(&mut self, key: &str) -> String {
        let (domain, name) = match key.split_once('/') {
            Some((domain, name)) if LABEL_DOMAINS.contains(domain) => (format!("{domain}/"), name),
            Some((domain, name)) => (self.name(domain) + "/", name),
            None => (String::new(), key),
        };
        if LABEL_NAMES.contains(name) {
            return domain + name;
        }
        // A fix leaves out the labels that end so.
        let endings = changing_label_endings().map(|ending| ending.trim_start_matches(['-', '/']));
        let ending = endings.filter(|ending| {
            name.strip_suffix(ending).is_some_and(|start| start.chars().next_back().is_none_or(is_separator))
        });
        let (start, ending) = name.split_at(name.len() - ending.map(str::len).max().unwrap_or(0));
        domain + &self.name(start) + ending
    }

    /// Of a kernel, a kubelet or Calico. A site's own build may have its name in it.
    pub(crate) fn version(&mut self, version: &str) -> String {
        static STANDARD: LazyLock<Regex> = LazyLock::new(|| {
            let words =
                "amd64|arm64|aarch64|x86|generic|cloud|rt|lts|eks|gke|aws|azure|gcp|flatcar|talos|dev";
            Regex::new(&format!(r"^(?:(?:v|el|fc|deb|rc|amzn|rke2r|k3s)?[0-9][0-9.-]*|{words})$"))
                .expect("a valid constant")
        });
        self.name_keeping(version, |word| STANDARD.is_match(word))
    }
}

#[cfg(test)]
mod tests {
    use crate::{Redactor, after_survey};

    #[test]
    fn a_name_is_replaced_alike_wherever_it_stands() {
        let names = |redactor: &mut Redactor| {
            ["shop", "allow-web", "shop/knp.default.allow-web", "kube-proxy-ip-10-0-0-1", "kube-systems"]
                .map(|name| redactor.name(name))
        };
        let [namespace, policy, both, pod, near] = names(&mut after_survey(|redactor| drop(names(redactor))));
        assert_eq!(both, format!("{namespace}/knp.default.{policy}"));
        assert!(pod.starts_with("kube-proxy-") && pod.split('-').count() == 4, "{pod}");
        assert!(!near.contains("kube"), "{near}");
    }

    #[test]
    fn only_the_standard_parts_of_a_label_key_stay() {
        let keys = |redactor: &mut Redactor| {
            ["pcns.kubernetes.io/metadata.name", "node-role.kubernetes.io/payments", "acme.com/config-hash"]
                .map(|key| redactor.label_key(key))
        };
        let [standard, role, own] = keys(&mut after_survey(|redactor| drop(keys(redactor))));
        assert_eq!(standard, "pcns.kubernetes.io/metadata.name");
        assert!(role.starts_with("node-role.kubernetes.io/nm"), "{role}");
        assert!(own.ends_with("-hash") && !own.contains("acme") && !own.contains("config"), "{own}");
    }
}
