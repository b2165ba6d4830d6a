//! nft's text as statements and tokens. A statement ends with its line or at a semicolon, unless a brace is open.

use crate::parse::lines::Lines;

#[derive(Debug, PartialEq, Eq)]
pub enum Item<'a> {
    /// Its text, and the comment that ended it, without the sign.
    Statement(&'a str, Option<&'a str>),
    /// What stands before a block's opening brace.
    Open(&'a str),
    Close,
    /// The text ends, or ends within a statement's braces or quotes.
    End,
}

/// With `blocks`, a brace opens a block; otherwise it belongs to the statement.
pub fn next_item<'a>(lines: &mut Lines<'a>, blocks: bool) -> Item<'a> {
    if lines.peek().is_none() {
        return Item::End;
    }
    let text = lines.rest;
    let (mut depth, mut quoted, mut comment) = (0usize, false, None);
    let mut bytes = text.bytes().enumerate();
    let (end, next) = loop {
        let Some((at, byte)) = bytes.next() else {
            if depth > 0 || quoted {
                lines.advance(text.len());
                return Item::End;
            }
            break (text.len(), text.len());
        };
        match byte {
            b'\n' if depth == 0 => break (at, at + 1),
            b'\n' => quoted = false,
            b'"' => quoted = !quoted,
            _ if quoted => {}
            b'#' => {
                let end = bytes.find(|&(_, byte)| byte == b'\n').map_or(text.len(), |(end, _)| end);
                if depth == 0 {
                    comment = text.get(at + 1..end).map(str::trim);
                    break (at, end + 1);
                }
            }
            b';' if depth == 0 => break (at, at + 1),
            b'{' if depth == 0 && blocks => {
                lines.advance(at + 1);
                return Item::Open(text.get(..at).unwrap_or_default().trim());
            }
            b'{' => depth += 1,
            b'}' if depth > 0 => depth -= 1,
            b'}' if text.get(..at).is_some_and(|before| before.trim().is_empty()) => {
                lines.advance(at + 1);
                return Item::Close;
            }
            b'}' => break (at, at),
            _ => {}
        }
    };
    lines.advance(next);
    Item::Statement(text.get(..end).unwrap_or_default().trim(), comment)
}

/// A statement's tokens: words, strings with their quotes, and punctuation.
#[derive(Clone, Copy)]
pub struct Tokens<'a> {
    /// It never starts with a space.
    pub rest: &'a str,
}

impl<'a> Tokens<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text.trim_start() }
    }

    /// Empty at the end.
    pub fn peek(&self) -> &'a str {
        let is_punctuation = |byte: u8| matches!(byte, b'{' | b'}' | b'(' | b')' | b',' | b'|' | b'&' | b'^');
        let mut bytes = self.rest.bytes();
        let length = match bytes.next() {
            None => 0,
            Some(b'"') => bytes.position(|byte| byte == b'"').map_or(self.rest.len(), |end| end + 2),
            Some(first) if is_punctuation(first) => 1,
            Some(_) => bytes
                .position(|byte| byte.is_ascii_whitespace() || is_punctuation(byte))
                .map_or(self.rest.len(), |end| end + 1),
        };
        self.rest.get(..length).unwrap_or(self.rest)
    }

    pub fn take(&mut self) -> Option<&'a str> {
        let token = self.peek();
        self.rest = self.rest.get(token.len()..).unwrap_or_default().trim_start();
        (!token.is_empty()).then_some(token)
    }

    pub fn eat(&mut self, wanted: &str) -> bool {
        self.peek() == wanted && self.take().is_some()
    }

    pub fn eat_any(&mut self, wanted: &[&str]) -> Option<&'a str> {
        if wanted.contains(&self.peek()) { self.take() } else { None }
    }

    pub fn expect(&mut self, wanted: &str) -> Option<()> {
        self.eat(wanted).then_some(())
    }

    /// Takes what is within braces, if they come next.
    pub fn braces(&mut self) -> Option<&'a str> {
        self.expect("{")?;
        let (start, mut depth) = (*self, 1usize);
        loop {
            let inner = self.since(start);
            match self.take()? {
                "{" => depth += 1,
                "}" if depth == 1 => return Some(inner),
                "}" => depth -= 1,
                _ => {}
            }
        }
    }

    /// The text that was taken since `earlier`.
    pub fn since(&self, earlier: Self) -> &'a str {
        earlier.rest.get(..earlier.rest.len() - self.rest.len()).unwrap_or_default().trim_end()
    }
}

pub fn unquoted(token: &str) -> &str {
    token.strip_prefix('"').and_then(|token| token.strip_suffix('"')).unwrap_or(token)
}

/// On one line, with single spaces between the tokens that had any.
pub fn one_line(text: &str) -> String {
    if text.contains('\n') {
        text.lines().map(str::trim).filter(|line| !line.is_empty()).collect::<Vec<_>>().join(" ")
    } else {
        text.to_owned()
    }
}
