//! A dump's lines, and each line's words, quoted texts and remark.

/// A comment may have line breaks in it, but holds only 256 bytes.
const MAX_LINES_OF_A_TEXT: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    /// iptables and ipset: only spaces end a word, and a backslash escapes a quote.
    Options,
    Nftables,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token<'a> {
    Word(&'a str),
    /// Without its quotes, and with its escapes.
    Text(&'a str),
    /// A quote that is not closed, and the rest of the line.
    Unclosed,
    /// From its `#` on.
    Remark(&'a str),
}

impl<'a> Token<'a> {
    /// Empty for any other token.
    pub fn word(self) -> &'a str {
        if let Self::Word(word) = self { word } else { "" }
    }
}

pub struct Line<'a> {
    /// Each with the white space before it.
    pub tokens: Vec<(&'a str, Token<'a>)>,
    pub has_end: bool,
}

impl<'a> Line<'a> {
    /// Empty past the line's end, and for a token that is no word.
    pub fn word(&self, place: usize) -> &'a str {
        self.tokens.get(place).map_or("", |(_, token)| token.word())
    }

    /// The word that many places before this one.
    pub fn before(&self, place: usize, distance: usize) -> &'a str {
        place.checked_sub(distance).map_or("", |place| self.word(place))
    }

    /// Appends what `replace` makes of each token. An empty result leaves the token out.
    pub fn rewrite(&self, out: &mut String, mut replace: impl FnMut(usize, Token<'a>) -> String) {
        for (place, &(space, token)) in self.tokens.iter().enumerate() {
            let replacement = replace(place, token);
            if !replacement.is_empty() {
                out.extend([space, &replacement]);
            }
        }
        out.extend(self.has_end.then_some('\n'));
    }
}

pub fn lines(mut rest: &str, syntax: Syntax) -> impl Iterator<Item = Line<'_>> {
    std::iter::from_fn(move || {
        let ends = rest.split_inclusive('\n').scan(0, |end, line| {
            *end += line.len();
            Some(*end)
        });
        let mut readings = ends.take(MAX_LINES_OF_A_TEXT).map(|end| (end, line(&rest[..end], syntax)));
        let is_whole =
            |(_, line): &(usize, Line<'_>)| line.tokens.last().is_none_or(|last| last.1 != Token::Unclosed);
        let first = readings.next()?;
        let (end, line) = if is_whole(&first) { first } else { readings.find(is_whole).unwrap_or(first) };
        rest = &rest[end..];
        Some(line)
    })
}

fn line(text: &str, syntax: Syntax) -> Line<'_> {
    let is_space = |it: char| it.is_ascii_whitespace();
    let is_punctuation = |it: char| syntax == Syntax::Nftables && "{}(),;|&^".contains(it);
    let (mut tokens, mut rest) = (Vec::new(), text.trim_end_matches(is_space));
    while !rest.is_empty() {
        let space;
        (space, rest) = rest.split_at(rest.len() - rest.trim_start_matches(is_space).len());
        let (token, length) = if let Some(inner) = rest.strip_prefix('"') {
            closing_quote(inner, syntax)
                .map_or((Token::Unclosed, rest.len()), |end| (Token::Text(&inner[..end]), end + 2))
        } else if rest.starts_with('#') {
            (Token::Remark(rest), rest.len())
        } else {
            let end =
                rest.find(|it| is_space(it) || is_punctuation(it) || it == '"').unwrap_or(rest.len()).max(1);
            (Token::Word(&rest[..end]), end)
        };
        tokens.push((space, token));
        rest = &rest[length..];
    }
    Line { tokens, has_end: text.ends_with('\n') }
}

fn closing_quote(text: &str, syntax: Syntax) -> Option<usize> {
    let mut bytes = text.bytes().enumerate();
    loop {
        match bytes.next()? {
            (at, b'"') => return Some(at),
            (_, b'\\') if syntax == Syntax::Options => _ = bytes.next(),
            _ => {}
        }
    }
}
