//! Comments and log prefixes. What the diagnosis reads in them stays, with its names replaced, and the rest is removed.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::Redactor;
use crate::vocabulary::COMMENT_PHRASES;

/// `NAME` stands for a name. A group's own name says how it is replaced.
const FORMS: [&str; 9] = [
    "^cali:(?<hash>[A-Za-z0-9_-]{16})",
    r"(?-u:\b)(?:Policy|Profile|(?:Kubernetes|KubernetesCluster|Global)?NetworkPolicy) (?<policy>NAME) (?:in|e)gress",
    "(?:Start|End) of tier (?<tier>NAME)",
    // The name of an admin policy's rule.
    r"(?-u:\b)name=(?<rule>NAME)",
    // How the programs that steer packets begin their comments.
    "^(?:AWS[-,]|cilium:|flanneld?|ip-masq(?:-agent)?|istio-|proxy-init/|NodeLocal DNS|wg-quick|calico|kube-proxy)",
    r"^(?<service>[a-z0-9-]+/[a-z0-9-]+(?::[a-z0-9-]*)?)(?: -> (?<backend>\S+))?(?: |$)",
    "(?:traffic not accepted by|to chain) (?<chain>KUBE-[A-Z0-9-]+)",
    "POD name:(?<pod>NAME) namespace: ?(?<namespace>NAME)",
    "run through nw policy (?<applied>NAME)",
];

static KNOWN: LazyLock<Regex> = LazyLock::new(|| {
    let mut phrases: Vec<String> = COMMENT_PHRASES.lines().map(regex::escape).collect();
    phrases.sort_by_key(|phrase| std::cmp::Reverse(phrase.len()));
    let forms = FORMS.join("|").replace("NAME", r#"[^[:space:]"\\;]+"#);
    Regex::new(&format!("{forms}|{}", phrases.join("|"))).expect("a valid constant")
});

impl Redactor {
    pub(super) fn comment(&mut self, comment: &str) -> String {
        if let Some(known) = self.cache.comments.get(comment) {
            return known.clone();
        }
        let (mut replacement, mut end) = (String::new(), 0);
        for captures in KNOWN.captures_iter(comment) {
            let found = captures.get_match();
            replacement += &self.free_text(&comment[end..found.start()]);
            replacement += &self.known_part(comment, &captures);
            end = found.end();
        }
        replacement += &self.free_text(&comment[end..]);
        self.cache.comments.insert(comment.to_owned(), replacement.clone());
        replacement
    }

    fn known_part(&mut self, comment: &str, captures: &Captures<'_>) -> String {
        let (mut replacement, mut end) = (String::new(), captures.get_match().start());
        for (group, found) in
            KNOWN.capture_names().zip(captures.iter()).filter_map(|(name, found)| name.zip(found))
        {
            let text = found.as_str();
            replacement += &comment[end..found.start()];
            replacement += &match group {
                "hash" => self.key.remember(self.key.tag(text, text.len()), text),
                "backend" => self.value(text),
                "chain" => self.chain(text),
                _ => self.name(text),
            };
            self.surveyed.commented.extend((group == "policy").then(|| text.to_owned()));
            end = found.end();
        }
        replacement + &comment[end..captures.get_match().end()]
    }

    /// What separates it from the parts beside it stays.
    fn free_text(&mut self, text: &str) -> String {
        if text.replace("\\\"", "").chars().all(|it| " ;.".contains(it)) {
            return text.to_owned();
        }
        let opened = text.trim_start_matches([' ', ';']);
        let middle = opened.trim_end_matches([' ', ';']);
        format!("{}{}{}", &text[..text.len() - opened.len()], self.removed(middle), &opened[middle.len()..])
    }

    /// That of Calico's flow logs, such as `DPI1|POLICY`, has the number of the policy's rule.
    pub(super) fn log_prefix(&mut self, prefix: &str) -> String {
        static FLOW_LOG: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"^([ADP][PR][IE][0-9]{0,4})(?:\|([A-Za-z0-9/._-]+))?$").expect("a valid constant")
        });
        let Some(parts) = FLOW_LOG.captures(prefix) else { return self.removed(prefix) };
        let policy = parts.get(2).map(|id| format!("|{}", self.policy_id(id.as_str())));
        parts[1].to_owned() + &policy.unwrap_or_default()
    }
}
