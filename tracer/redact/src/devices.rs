//! Replaces a device's name character by character, so that it keeps its length and wildcards such as `cali7+` still
//! match it. The start of a standard name stays.

use crate::Redactor;
use crate::vocabulary::{DEVICE_NAMES, NUMBERED_DEVICES};

/// What follows the stem in `enp0s31f6`, `ens1f0np0` or `bond0.100`.
fn is_numbering(text: &str) -> bool {
    text.split(['.', 's', 'f', 'n', 'p', 'd', 'v'])
        .all(|part| part.len() <= 4 && part.bytes().all(|it| it.is_ascii_digit()))
}

fn begins_standard_name(start: &str) -> bool {
    DEVICE_NAMES.iter().chain(NUMBERED_DEVICES.iter()).any(|name| name.starts_with(start))
        || NUMBERED_DEVICES.iter().any(|stem| start.strip_prefix(stem).is_some_and(is_numbering))
}

/// Longer than any device's name.
const MAX_LENGTH: usize = 32;

impl Redactor {
    pub(crate) fn device(&mut self, name: &str) -> String {
        if let Some(known) = self.cache.devices.get(name) {
            return known.clone();
        }
        let replacement = if name.len() <= MAX_LENGTH && name.bytes().all(|byte| byte.is_ascii_graphic()) {
            let stem = name.trim_end_matches(['+', '*']);
            let replaced: String =
                stem.char_indices().map(|(at, own)| self.character(&stem[..at], own)).collect();
            self.key.remember(replaced.replace('.', "/"), &stem.replace('.', "/"));
            self.key.remember(replaced, stem) + &name[stem.len()..]
        } else {
            self.opaque("", name)
        };
        self.cache.devices.insert(name.to_owned(), replacement.clone());
        replacement
    }

    fn character(&self, before: &str, own: char) -> char {
        let is_kept = |character: char| begins_standard_name(&format!("{before}{character}"));
        if !own.is_ascii_alphanumeric() || is_kept(own) {
            return own;
        }
        let mut circle: Vec<char> = match own.is_ascii_uppercase() {
            true => ('A'..='Z').collect(),
            false => ('0'..='9').chain('a'..='z').collect(),
        };
        if begins_standard_name(before) {
            circle.retain(|&character| !is_kept(character));
        }
        // Each character becomes the next one in a shuffled circle, so none stays.
        let hash = self.key.hash("device", before.as_bytes());
        for (last, byte) in hash.into_iter().enumerate().take(circle.len()) {
            circle.swap(last, usize::from(byte) % (last + 1));
        }
        let place = circle.iter().position(|&character| character == own).unwrap_or_default();
        circle[(place + 1) % circle.len()]
    }
}

#[cfg(test)]
mod tests {
    use crate::after_survey;

    #[test]
    fn standard_names_stay_and_wildcards_still_match_the_others() {
        let mut redactor = after_survey(|_| {});
        for name in
            ["lo", "eth0", "enp0s31f6", "bond0.100", "flannel.1", "vxlan-v6.calico", "cali+", "kube-ipvs0"]
        {
            assert_eq!(redactor.device(name), name);
        }
        for (wildcard, name) in
            [("cali7+", "cali76ef6a2506c"), ("acme*", "acme-dmz"), ("enx+", "enx0011223344aa")]
        {
            let (start, new) = (redactor.device(wildcard), redactor.device(name));
            assert!(new.starts_with(start.trim_end_matches(['+', '*'])), "{start} and {new}");
            assert_eq!(new.len(), name.len());
            assert!(name.bytes().zip(new.bytes()).skip(5).all(|(old, new)| old != new), "{new}");
        }
    }
}
