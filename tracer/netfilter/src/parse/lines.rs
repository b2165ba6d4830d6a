//! A position in a dump's text, from which one parser hands over to the next.

use crate::saved::is_fence;

#[derive(Clone, Copy)]
pub struct Lines<'a> {
    pub rest: &'a str,
    /// Of the line that `rest` starts in, from 1.
    pub number: usize,
    /// What a message calls the text: a file's name, or a tool's.
    pub origin: &'a str,
    /// How much of the text is left after the current line's last word. A whole nft table may stand on one line,
    /// whose end must not be searched for at each statement.
    after_line: usize,
}

impl<'a> Lines<'a> {
    pub fn new(text: &'a str, origin: &'a str) -> Self {
        Self { rest: text, number: 1, origin, after_line: usize::MAX }
    }

    /// The next line that is neither empty nor a code fence, without its indentation.
    pub fn peek(&mut self) -> Option<&'a str> {
        loop {
            if self.rest.len() <= self.after_line {
                self.after_line = self.rest.len() - self.rest.lines().next()?.trim_end().len();
            }
            let line = self.rest.get(..self.rest.len() - self.after_line)?.trim_start();
            if !line.is_empty() && !is_fence(line) {
                return Some(line);
            }
            self.skip();
        }
    }

    pub fn skip(&mut self) {
        self.rest = self.rest.split_once('\n').map_or("", |(_, rest)| rest);
        self.number += 1;
    }

    /// Goes on by a number of bytes.
    pub fn advance(&mut self, bytes: usize) {
        let (passed, rest) = self.rest.split_at_checked(bytes).unwrap_or((self.rest, ""));
        self.number += passed.bytes().filter(|&byte| byte == b'\n').count();
        self.rest = rest;
    }

    pub fn here(&self) -> String {
        format!("line {} of {}", self.number, self.origin)
    }
}

/// What tools print to standard error, which a terminal mixes into a dump.
pub fn is_noise(line: &str) -> bool {
    ["Warning:", "WARNING:", "warning:", "sudo:", "[sudo]"].iter().any(|start| line.starts_with(start))
}

/// The start of a text from outside, for a message.
pub fn excerpt(text: &str) -> String {
    const MAX_CHARS: usize = 60;
    match text.char_indices().nth(MAX_CHARS).and_then(|(end, _)| text.get(..end)) {
        Some(start) => format!("`{start}…`"),
        None => format!("`{text}`"),
    }
}
