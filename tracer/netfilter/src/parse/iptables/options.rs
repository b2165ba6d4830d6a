//! A rule's line as options with their arguments, by the quoting that `iptables-save` uses.

use std::borrow::Cow;

use smallvec::SmallVec;

/// These take the next word whatever it looks like.
const TAKE_TEXT: [&str; 13] = [
    "-A",
    "-j",
    "-g",
    "-i",
    "-o",
    "-m",
    "--comment",
    "--match-set",
    "--name",
    "--string",
    "--log-prefix",
    "--nflog-prefix",
    "--nfacct-name",
];

#[derive(Debug)]
pub struct Opt<'a> {
    pub negated: bool,
    pub name: &'a str,
    pub arguments: SmallVec<[Cow<'a, str>; 2]>,
    /// Where it stands in the line.
    pub start: usize,
    pub end: usize,
}

impl Opt<'_> {
    /// The one argument.
    pub fn argument(&self) -> Option<&str> {
        match self.arguments.as_slice() {
            [only] => Some(only),
            _ => None,
        }
    }
}

/// `None` where a quote is not closed, or a word belongs to no option.
pub fn split(line: &str) -> Option<Vec<Opt<'_>>> {
    let mut options: Vec<Opt<'_>> = Vec::with_capacity(16);
    let mut negated = false;
    let mut rest = line.trim_start();
    while !rest.is_empty() {
        let start = line.len() - rest.len();
        let wants_text =
            options.last().is_some_and(|last| last.arguments.is_empty() && TAKE_TEXT.contains(&last.name));
        let (word, after) = match rest.strip_prefix('"') {
            Some(inner) => quoted(inner)?,
            None => {
                let (word, after) = rest
                    .split_at(rest.bytes().position(|byte| byte.is_ascii_whitespace()).unwrap_or(rest.len()));
                if word == "!" {
                    (negated, rest) = (true, after.trim_start());
                    continue;
                }
                if !wants_text && word.starts_with('#') {
                    break;
                }
                if !wants_text && word.starts_with('-') {
                    let (negated, end) = (std::mem::take(&mut negated), start + word.len());
                    options.push(Opt { negated, name: word, arguments: SmallVec::new(), start, end });
                    rest = after.trim_start();
                    continue;
                }
                (Cow::Borrowed(word), after)
            }
        };
        let last = options.last_mut()?;
        // Before 1.4.3, the sign stood between an option and its argument.
        last.negated |= std::mem::take(&mut negated);
        last.arguments.push(word);
        last.end = line.len() - after.len();
        rest = after.trim_start();
    }
    (!negated).then_some(options)
}

/// The text up to the closing quote, and what follows that.
fn quoted(inner: &str) -> Option<(Cow<'_, str>, &str)> {
    let (plain, after) = inner.split_once('"')?;
    if !plain.contains('\\') {
        return Some((Cow::Borrowed(plain), after));
    }
    let mut text = String::new();
    let mut chars = inner.chars();
    loop {
        match chars.next()? {
            '"' => return Some((Cow::Owned(text), chars.as_str())),
            '\\' => text.push(chars.next()?),
            other => text.push(other),
        }
    }
}
