//! Text for a terminal: wrapped to its width, coloured where it shows colour, and always cleaned.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use textwrap::core::display_width;

use super::{Terminal, clean};
use podpath_analysis::{Command, Fix, Token};

/// Colour only repeats what a mark or a word says too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Plain,
    Strong,
    Faint,
    Good,
    Bad,
    Unsure,
    Command,
}

impl Tone {
    fn style(self) -> Style {
        match self {
            Self::Plain => Style::new(),
            Self::Strong => Style::new().bold(),
            Self::Faint => Style::new().dimmed(),
            Self::Good => AnsiColor::Green.on_default(),
            Self::Bad => AnsiColor::Red.on_default().bold(),
            Self::Unsure => AnsiColor::Yellow.on_default().bold(),
            Self::Command => AnsiColor::Cyan.on_default(),
        }
    }
}

/// Where the text of a [`Printer::field`] begins.
const FIELD_INDENT: usize = 8;

pub struct Printer<W> {
    out: W,
    terminal: Terminal,
}

impl<W: Write> Printer<W> {
    pub fn new(out: W, terminal: Terminal) -> Self {
        Self { out, terminal }
    }

    pub fn width(&self) -> usize {
        self.terminal.width
    }

    pub fn blank(&mut self) -> io::Result<()> {
        writeln!(self.out)
    }

    /// One line, however long.
    pub fn line(&mut self, spans: &[(Tone, &str)]) -> io::Result<()> {
        for &(tone, text) in spans {
            self.span(tone, &clean(text))?;
        }
        self.blank()
    }

    /// `lead` as it is, and then `body`, wrapped so that it stays to the right of `lead`. An address, a name
    /// or a short quotation is never split.
    pub fn wrapped(&mut self, lead: &[(Tone, &str)], body: &[(Tone, &str)]) -> io::Result<()> {
        let mut indent = 0;
        for &(tone, text) in lead {
            let text = clean(text);
            indent += display_width(&text);
            self.span(tone, &text)?;
        }
        let room = self.terminal.width.saturating_sub(indent).max(20);
        let mut used = 0;
        for &(tone, text) in body {
            let text = clean(text);
            let mut run = String::new();
            for word in words(&text, room) {
                let width = display_width(word);
                if used > 0 && used + 1 + width > room {
                    self.span(tone, &std::mem::take(&mut run))?;
                    write!(self.out, "\n{:indent$}", "")?;
                    used = 0;
                }
                if used > 0 {
                    run.push(' ');
                    used += 1;
                }
                run.push_str(word);
                used += width;
            }
            self.span(tone, &run)?;
        }
        self.blank()
    }

    pub fn paragraph(&mut self, indent: usize, tone: Tone, text: &str) -> io::Result<()> {
        self.wrapped(&[(Tone::Plain, &" ".repeat(indent))], &[(tone, text)])
    }

    /// A paragraph under a short label such as `Why`. An empty label continues the field above.
    pub fn field(&mut self, label: &str, tone: Tone, text: &str) -> io::Result<()> {
        self.wrapped(&[(Tone::Strong, &field_label(label))], &[(tone, text)])
    }

    /// Paragraphs under one label.
    pub fn fields(&mut self, mut label: &str, texts: impl IntoIterator<Item: AsRef<str>>) -> io::Result<()> {
        texts
            .into_iter()
            .try_for_each(|text| self.field(std::mem::take(&mut label), Tone::Plain, text.as_ref()))
    }

    /// Like [`field`](Self::field), but its lines are continued as in a shell, so that it survives being copied.
    pub fn command(&mut self, mut label: &str, command: &Command) -> io::Result<()> {
        let room = self.terminal.width.saturating_sub(FIELD_INDENT);
        let mut line = String::new();
        let words: Vec<String> =
            command.tokens().iter().map(|token| clean(&token.to_string()).into_owned()).collect();
        for (index, (word, token)) in words.iter().zip(command.tokens()).enumerate() {
            // A further command that does not fit on this line begins the next.
            let together = &words
                [index..if matches!(token, Token::Pipe | Token::And) { words.len() } else { index + 1 }];
            let continuation = if index + together.len() < words.len() { " \\".len() } else { 0 };
            let width = display_width(&together.join(" ")) + continuation;
            if !line.is_empty() && display_width(&line) + 1 + width > room {
                let label = field_label(std::mem::take(&mut label));
                self.line(&[(Tone::Strong, &label), (Tone::Command, &format!("{line} \\"))])?;
                line = format!("  {word}");
            } else {
                line += &format!("{}{word}", if line.is_empty() { "" } else { " " });
            }
        }
        self.line(&[(Tone::Strong, &field_label(label)), (Tone::Command, &line)])
    }

    /// The `Fix` field: the advice, and each command under the place to run it. The fix's note is left to the caller.
    pub fn fix(&mut self, fix: &Fix) -> io::Result<()> {
        self.labelled_fix("Fix", fix)
    }

    /// The fixes of the obstacles behind this one's fault.
    pub fn following_fixes(&mut self, fix: &Fix) -> io::Result<()> {
        fix.following().try_for_each(|next| {
            self.labelled_fix("Then", next)?;
            self.fields("", next.remarks())
        })
    }

    fn labelled_fix(&mut self, mut label: &str, fix: &Fix) -> io::Result<()> {
        if let Some(advice) = &fix.advice {
            self.field(std::mem::take(&mut label), Tone::Plain, advice)?;
        }
        for (location, mut commands) in fix.by_location() {
            if let Some(heading) = location.heading() {
                self.field(std::mem::take(&mut label), Tone::Plain, &heading)?;
            }
            commands.try_for_each(|command| self.command(std::mem::take(&mut label), command))?;
        }
        Ok(())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    fn span(&mut self, tone: Tone, text: &str) -> io::Result<()> {
        let style = if self.terminal.colour && !text.trim().is_empty() { tone.style() } else { Style::new() };
        write!(self.out, "{style}{text}{style:#}")
    }
}

fn field_label(label: &str) -> String {
    format!("  {label:<width$} ", width = FIELD_INDENT - 3)
}

/// Splits at spaces, but keeps what stands in double quotes or backticks together where a line has room.
fn words(text: &str, room: usize) -> Vec<&str> {
    let mut quote = None;
    let units = text.split(|c| {
        match quote {
            None if c == '"' || c == '`' => quote = Some(c),
            Some(open) if c == open => quote = None,
            _ => {}
        }
        c == ' ' && quote.is_none()
    });
    let mut words = Vec::new();
    for unit in units {
        let fits = display_width(unit) <= room;
        words.extend(unit.split(|c| c == ' ' && !fits).filter(|word| !word.is_empty()));
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(
        terminal: Terminal,
        write: impl FnOnce(&mut Printer<&mut Vec<u8>>) -> io::Result<()>,
    ) -> String {
        let mut out = Vec::new();
        write(&mut Printer::new(&mut out, terminal)).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn prose_wraps_under_its_label_and_keeps_quotations_whole() {
        let narrow = Terminal { width: 32, ..Terminal::default() };
        let text = written(narrow, |printer| {
            printer.field("Why", Tone::Plain, r#"the rule says "no way in" to kube-dns"#)
        });
        assert_eq!(text, "  Why   the rule says\n        \"no way in\" to kube-dns\n");
    }

    #[test]
    fn a_long_command_is_still_one_command_to_a_shell() {
        let command = Command::new(["-I", "a  b c", "d \" e", "f g", "|"].repeat(9));
        let text = written(Terminal::default(), |printer| printer.command("", &command));
        assert!(text.lines().count() > 1 && text.lines().all(|line| line.len() <= 80), "{text}");
        assert_eq!(
            shlex::split(&text.replace("\\\n", "")).unwrap(),
            shlex::split(&command.to_string()).unwrap()
        );
    }

    #[test]
    fn a_command_that_goes_with_advice_is_continued_too() {
        let fix = Fix::advice("Turn it off.").with_node_command("a", ["tx-checksum-ip", "off"].repeat(5));
        let text = written(Terminal::default(), |printer| printer.fix(&fix));
        let lines: Vec<_> = text.lines().map(str::trim).collect();
        assert_eq!(lines[..2], ["Fix   Turn it off.", "On a, as root:"]);
        assert!(lines.len() == 4 && lines[2].ends_with(" \\"), "{text}");
    }

    #[test]
    fn a_pipeline_breaks_before_its_pipe() {
        let command = Command::apply_fix(["report", &"x".repeat(34)], &[]);
        let text = written(Terminal::default(), |printer| printer.command("", &command));
        assert!(text.ends_with("-o fix \\\n          | kubectl apply -f -\n"), "{text}");
    }

    #[test]
    fn the_only_escapes_are_the_pages_own() {
        let write = |colour| {
            written(Terminal { colour, ..Terminal::default() }, |printer| {
                printer.paragraph(0, Tone::Good, "a\x1b]0;b\x07")
            })
        };
        assert_eq!(write(false), "a\\u{1b}]0;b\\u{7}\n");
        assert_eq!(write(true), "\x1b[32ma\\u{1b}]0;b\\u{7}\x1b[0m\n");
    }
}
