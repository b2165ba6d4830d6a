//! Sentences that podpath wrote, with names and other programs' errors in them. A word stays only if podpath's own
//! messages have it and no node or object is called that.

use crate::Redactor;
use crate::vocabulary::{PATH_WORDS, SENTENCE_WORDS};

/// As in `svc/shop/web`.
const KINDS: [&str; 12] =
    ["svc", "pod", "node", "ns", "deploy", "sts", "ds", "rs", "job", "ingress", "webhook", "apiservice"];
const PROTOCOLS: [&str; 4] = ["/tcp", "/udp", "/sctp", "/icmp"];

/// A count, a port or a duration.
fn is_small_number(word: &str) -> bool {
    let digits = ["ms", "s", "m", "h", "%"].iter().find_map(|unit| word.strip_suffix(unit)).unwrap_or(word);
    digits.splitn(2, '.').all(|part| part.parse::<u16>().is_ok())
}

impl Redactor {
    pub(crate) fn sentences(&mut self, sentences: &[String]) -> Vec<String> {
        sentences.iter().map(|sentence| self.sentence(sentence)).collect()
    }

    pub(crate) fn sentence(&mut self, sentence: &str) -> String {
        sentence.split_whitespace().map(|word| self.punctuated(word)).collect::<Vec<_>>().join(" ")
    }

    fn punctuated(&mut self, text: &str) -> String {
        let opened = text.trim_start_matches(['(', '"', '\'', '`']);
        let word = opened.trim_end_matches(['.', ',', ';', ')', '"', '\'', '`', '?']);
        let word = if word.ends_with("::") { word } else { word.trim_end_matches([':', ')']) };
        let word = word.strip_suffix("'s").unwrap_or(word);
        format!("{}{}{}", &text[..text.len() - opened.len()], self.bare(word), &opened[word.len()..])
    }

    fn bare(&mut self, word: &str) -> String {
        if self.surveyed.names.contains(word) {
            return self.name(word);
        }
        if SENTENCE_WORDS.contains(word.to_lowercase().as_str()) || is_small_number(word) {
            return word.to_owned();
        }
        if word.contains("://") {
            return self.url(word);
        }
        if word.starts_with('/') {
            return self.path(word);
        }
        if word.contains('=') {
            return word.split(',').map(|label| self.label(label)).collect::<Vec<_>>().join(",");
        }
        match word.split_once('/').filter(|(kind, _)| KINDS.contains(kind)) {
            Some((kind, name)) => format!("{kind}/{}", self.with_port(name, Self::name)),
            None => self.with_port(word, Self::name),
        }
    }

    fn label(&mut self, text: &str) -> String {
        match text.split_once('=') {
            Some((key, value)) => format!("{}={}", self.label_key(key), self.name(value)),
            None => self.name(text),
        }
    }

    /// A name or an address, perhaps with `:PORT` and `/PROTOCOL`.
    pub(crate) fn with_port(&mut self, text: &str, replace: fn(&mut Self, &str) -> String) -> String {
        let start = PROTOCOLS.iter().find_map(|protocol| text.strip_suffix(protocol)).unwrap_or(text);
        let replacement = self.address_text(start).unwrap_or_else(|| match start.rsplit_once(':') {
            Some((name, port)) if port.parse::<u16>().is_ok() => format!("{}:{port}", replace(self, name)),
            _ if start.len() < text.len() && is_small_number(start) => start.to_owned(),
            _ => replace(self, start),
        });
        replacement + &text[start.len()..]
    }

    /// Without any user and password.
    pub(crate) fn url(&mut self, url: &str) -> String {
        let Some((scheme @ ("http" | "https"), rest)) = url.split_once("://") else {
            return self.removed(url);
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let host = authority.rsplit('@').next().unwrap_or_default();
        format!("{scheme}://{}{}", self.with_port(host, Self::host), self.url_path(path))
    }

    pub(crate) fn url_path(&mut self, path: &str) -> String {
        match path.strip_prefix('/').unwrap_or(path) {
            "" => path.to_owned(),
            // A path may hold any character, and must not be put back into a command.
            rest if rest.contains(|it: char| !it.is_ascii_alphanumeric() && !"-_./".contains(it)) => {
                format!("/{}", self.key.tag(rest, 11))
            }
            rest => self.opaque("/", rest),
        }
    }

    /// Of a file on a node.
    pub(crate) fn path(&mut self, path: &str) -> String {
        self.name_keeping(path, |word| PATH_WORDS.contains(word))
    }
}

#[cfg(test)]
mod tests {
    use crate::{Redactor, after_survey};

    #[test]
    fn a_sentence_keeps_podpaths_words_and_no_name() {
        let work = |redactor: &mut Redactor| {
            let names =
                ["server", "shop", "web", "10.42.0.7", "bank.example"].map(|name| redactor.object_name(name));
            let text = "The selector app=web of svc/shop/web:80 matches no pod on server (10.42.0.7:53/udp): ask \
                        https://me:hunter2@bank.example:8443/.";
            (names, redactor.sentence(text))
        };
        let ([node, shop, web, address, host], sentence) =
            work(&mut after_survey(|redactor| drop(work(redactor))));
        let expected = format!(
            "The selector app={web} of svc/{shop}/{web}:80 matches no pod on {node} ({address}:53/udp): ask \
             https://{host}:8443/."
        );
        assert_eq!(sentence, expected);
    }
}
