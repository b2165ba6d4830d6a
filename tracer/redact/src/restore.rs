//! Puts the original names and addresses back into any text, such as a report, a command or a manifest.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;
use regex::Regex;

use crate::Key;

/// An IPv6 prefix with an IPv4 address at its end is no longer, nor is a replacement.
const MAX_LENGTH: usize = 128;

pub fn restore(key: &Key, text: &str) -> String {
    let words = key.words.iter().map(|(word, replacement)| (replacement, word));
    let originals = words.chain(&key.originals).filter(|(_, original)| is_safe(original));
    let originals =
        originals.map(|(replacement, original)| (replacement.as_str(), original.as_str())).collect();
    let restorer = Restorer { key, originals };
    text.split_inclusive('\n').map(|line| quoted_if_no_string(line, restorer.line(line))).collect()
}

/// Whoever names a chain or a device must not write into the owner's terminal or shell that way.
fn is_safe(original: &str) -> bool {
    original.chars().all(|it| it.is_alphanumeric() || " -_.,:/=@+#[]".contains(it))
}

struct Restorer<'a> {
    key: &'a Key,
    originals: HashMap<&'a str, &'a str>,
}

impl Restorer<'_> {
    /// Takes the longest piece that begins and ends between words, and has an original.
    fn line(&self, line: &str) -> String {
        let is_in_word = |at: usize| line.as_bytes().get(at).is_some_and(u8::is_ascii_alphanumeric);
        let is_between_words =
            |at: usize| line.is_char_boundary(at) && !(at > 0 && is_in_word(at - 1) && is_in_word(at));
        let (mut restored, mut start) = (String::new(), 0);
        while start < line.len() {
            let ends =
                (start + 1..=line.len().min(start + MAX_LENGTH)).rev().filter(|&end| is_between_words(end));
            let found = ends.into_iter().find_map(|end| Some((end, self.original(&line[start..end])?)));
            let (end, piece) = found.unwrap_or_else(|| {
                let end = (start + 1..line.len()).find(|&end| is_between_words(end)).unwrap_or(line.len());
                (end, line[start..end].to_owned())
            });
            restored += &piece;
            start = end;
        }
        restored
    }

    /// An address that is not from the inputs stands for itself, so that no part of it is taken for another.
    fn original(&self, piece: &str) -> Option<String> {
        if let Some(original) = self.originals.get(piece) {
            return Some((*original).to_owned());
        }
        let original = match piece.parse::<IpNet>() {
            Ok(net) => self.key.original_net(net).map(|it| it.to_string()),
            Err(_) => {
                self.key.original_net(piece.parse::<IpAddr>().ok()?.into()).map(|it| it.addr().to_string())
            }
        };
        Some(original.unwrap_or_else(|| piece.to_owned()))
    }
}

/// In a manifest, `version: an1234` needs no quotes, but `version: 2` would be a number, which Kubernetes refuses.
fn quoted_if_no_string(line: &str, restored: String) -> String {
    static SCALAR: LazyLock<Regex> = LazyLock::new(|| {
        let number = r"[0-9][0-9_]*(?:\.[0-9_]*)?(?:e-?[0-9]+)?|0x[0-9a-f_]+|0o[0-7_]+|0b[01_]+|[0-9]{4}-[0-9]+-[0-9]+";
        Regex::new(&format!(r"(?i)^ +(?:- )?(?:\S+: |- )({number}|true|false|yes|no|on|off|y|n|null)\s*$"))
            .expect("a valid constant")
    });
    match SCALAR.captures(&restored).and_then(|captures| captures.get(1)) {
        Some(value) if line.split_whitespace().next_back() != Some(value.as_str()) => {
            format!("{}\"{}\"{}", &restored[..value.start()], value.as_str(), &restored[value.end()..])
        }
        _ => restored,
    }
}

#[cfg(test)]
mod tests {
    use super::restore;
    use crate::{Redactor, after_survey};

    #[test]
    fn names_addresses_and_prefixes_come_back_and_other_text_stays() {
        let work = |redactor: &mut Redactor| {
            let [pod, version, flag] = ["shop/web-1", "2", "true"].map(|name| redactor.name(name));
            let [net, socket, ipv6, mac] =
                ["10.42.0.0/16", "10.43.0.10:53", "[fd00:42::c8]:80", "66:aa:bb:cc:dd:01"]
                    .map(|text| redactor.address_text(text).unwrap());
            let (device, comment) = (redactor.device("dmz.7"), redactor.removed("it's $(id)"));
            let text = format!(
                "{pod} → {socket}, {net}. {ipv6} {mac} net.ipv4.conf.{}.rp_filter -i {device} 8.8.8.8\n  \
                 version: {version}\n  - {flag}\n  port: 80\n",
                device.replace('.', "/")
            );
            (text, comment)
        };
        let mut redactor = after_survey(|redactor| drop(work(redactor)));
        let (text, comment) = work(&mut redactor);
        assert_eq!(
            restore(&redactor.key, &text),
            "shop/web-1 → 10.43.0.10:53, 10.42.0.0/16. [fd00:42::c8]:80 66:aa:bb:cc:dd:01 \
             net.ipv4.conf.dmz/7.rp_filter -i dmz.7 8.8.8.8\n  version: \"2\"\n  - \"true\"\n  port: 80\n"
        );
        assert_eq!(restore(&redactor.key, &comment), comment);
    }
}
