//! Standard output and standard error: what they can show, and how outside text gets there harmlessly.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, BufWriter, ErrorKind, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anstream::{AutoStream, ColorChoice};

/// What standard output can show. The default suits a pipe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terminal {
    pub width: usize,
    pub colour: bool,
    /// It is a terminal, not a pipe or a file.
    pub is_attached: bool,
}

impl Default for Terminal {
    fn default() -> Self {
        Self { width: 80, colour: false, is_attached: false }
    }
}

impl Terminal {
    /// Honours `NO_COLOR`, `CLICOLOR_FORCE` and `TERM=dumb`. Prose is hard to read past 120 columns.
    pub fn detect() -> Self {
        let columns = terminal_size::terminal_size_of(io::stdout()).map(|(width, _)| usize::from(width.0));
        Self {
            width: columns.map_or(Self::default().width, |columns| columns.clamp(50, 120)),
            // This also turns escape codes on in a Windows console.
            colour: AutoStream::auto(io::stdout()).current_choice() == ColorChoice::AlwaysAnsi,
            is_attached: io::stdout().is_terminal(),
        }
    }
}

/// Whether a terminal or a browser would act on the character, or reorder the text around it.
pub(super) fn needs_escape(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
        || matches!(c, '\u{fffe}' | '\u{ffff}')
}

/// The text on one line, with each control character spelled out as an escape.
pub fn clean(text: &str) -> Cow<'_, str> {
    if !text.contains(needs_escape) {
        return Cow::Borrowed(text);
    }
    let mut cleaned = String::with_capacity(text.len() + 8);
    for c in text.chars() {
        if needs_escape(c) {
            cleaned.extend(c.escape_default());
        } else {
            cleaned.push(c);
        }
    }
    Cow::Owned(cleaned)
}

static IS_QUIET: AtomicBool = AtomicBool::new(false);

/// Turns [`progress`] off for the rest of the process.
pub fn be_quiet() {
    IS_QUIET.store(true, Ordering::Relaxed);
}

pub fn is_quiet() -> bool {
    IS_QUIET.load(Ordering::Relaxed)
}

/// Says on standard error what podpath is doing.
pub fn progress(message: impl Display) {
    if !is_quiet() {
        error(message);
    }
}

/// Writes a warning to standard error.
pub fn warn(message: impl Display) {
    error(format_args!("warning: {message}"));
}

/// Writes a message to standard error. Further lines are indented, so that none passes for a message itself.
pub fn error(message: impl Display) {
    let message = message.to_string();
    let lines: Vec<_> = message.lines().map(clean).collect();
    // There is nowhere left to report that standard error is closed.
    let _ = io::stderr().write_all(format!("podpath: {}\n", lines.join("\n  ")).as_bytes());
}

/// Buffered standard output. A reader that has gone, such as `head`, is no error: the rest is discarded, and
/// the exit code still tells the verdict.
pub fn stdout() -> impl Write + Send + 'static {
    BufWriter::with_capacity(64 << 10, UntilClosed(io::stdout()))
}

static HAS_PRINTED: AtomicBool = AtomicBool::new(false);

/// Whether anything was written to [`stdout`].
pub fn has_printed() -> bool {
    HAS_PRINTED.load(Ordering::Relaxed)
}

struct UntilClosed<W>(W);

impl<W: Write> Write for UntilClosed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        HAS_PRINTED.store(true, Ordering::Relaxed);
        unless_closed(self.0.write(bytes), bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        unless_closed(self.0.flush(), ())
    }
}

fn unless_closed<T>(result: io::Result<T>, instead: T) -> io::Result<T> {
    result.or_else(|error| if error.kind() == ErrorKind::BrokenPipe { Ok(instead) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_characters_are_spelled_out() {
        assert_eq!(clean("a\x1b[2J\r\n\u{9b}\u{202e}é→"), r"a\u{1b}[2J\r\n\u{9b}\u{202e}é→");
    }

    #[test]
    fn only_a_closed_pipe_is_ignored() {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        UntilClosed(writer).write_all(b"verdict").unwrap();
        assert!(UntilClosed(&mut [0u8; 2][..]).write_all(b"verdict").is_err());
    }
}
