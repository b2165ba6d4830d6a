//! Text files as people save them: from Windows, a terminal's log or a ticket. Line numbers are kept, so that
//! messages can name them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, ensure};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};

const MAX_BYTES: u64 = 256 << 20;

/// Reads and decodes a file of at most 256 MiB. `-` is standard input.
pub fn read_saved(path: &Path) -> anyhow::Result<String> {
    let unreadable = || format!("cannot read {}", path.display());
    let too_large = || format!("{} is larger than 256 MiB, the most that podpath reads", path.display());
    let mut bytes = Vec::new();
    if path == Path::new("-") {
        std::io::stdin().take(MAX_BYTES + 1).read_to_end(&mut bytes).with_context(unreadable)?;
    } else {
        let file = File::open(path).with_context(unreadable)?;
        let size = file.metadata().with_context(unreadable)?.len();
        ensure!(size <= MAX_BYTES, too_large());
        bytes.reserve(size as usize);
        file.take(MAX_BYTES + 1).read_to_end(&mut bytes).with_context(unreadable)?;
    }
    ensure!(bytes.len() as u64 <= MAX_BYTES, too_large());
    let is_compressed =
        [&b"\x1f\x8b"[..], b"\x28\xb5\x2f\xfd", b"PK\x03\x04"].iter().any(|magic| bytes.starts_with(magic));
    ensure!(
        !is_compressed,
        "{} is compressed: unpack it, or if it is a recording, give it to `podpath report`",
        path.display()
    );
    // Nearly every file needs no decoding, and so no second copy.
    Ok(match String::from_utf8(bytes) {
        Ok(text) if is_plain(&text) => text,
        Ok(text) => decode(text.as_bytes()),
        Err(error) => decode(error.as_bytes()),
    })
}

fn is_plain(text: &str) -> bool {
    text.is_ascii() && !['\0', '\r', '\x1b'].iter().any(|&c| text.contains(c))
}

/// UTF-8 or UTF-16, with or without a BOM, to plain text: LF line ends, ordinary spaces, no colour codes.
pub fn decode(bytes: &[u8]) -> String {
    let (text, _, _) = guess_encoding(bytes).decode(bytes);
    if is_plain(&text) {
        return text.into_owned();
    }
    let mut plain = String::with_capacity(text.len());
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match c {
            // A file that went through two terminals ends its lines in CR CR LF.
            '\r' if matches!(chars.peek(), Some('\r' | '\n')) => {}
            '\r' => plain.push('\n'),
            '\u{a0}' | '\u{202f}' => plain.push(' '),
            // Joining files leaves a BOM in the middle.
            '\u{feff}' | '\u{200b}' => {}
            '\x1b' if chars.next_if_eq(&'[').is_some() => {
                while chars.next_if(|c| (' '..='?').contains(c)).is_some() {}
                chars.next_if(|c| ('@'..='~').contains(c));
            }
            _ => plain.push(c),
        }
    }
    plain
}

/// For want of a BOM: ASCII in UTF-16 has a zero in every other byte.
fn guess_encoding(bytes: &[u8]) -> &'static Encoding {
    match bytes {
        [1..=255, 0, 1..=255, 0, ..] => UTF_16LE,
        [0, 1..=255, 0, 1..=255, ..] => UTF_16BE,
        _ => UTF_8,
    }
}

pub(super) fn is_fence(line: &str) -> bool {
    let line = line.trim_start();
    line.starts_with("```") || line.starts_with("~~~")
}

/// Undoes what mail and word processors do to a dump: `> ` before each line, and curly quotes.
pub(super) fn undo_mail_quoting(mut text: String) -> String {
    if text.starts_with("> ") || text.contains("\n> ") {
        text = text.split_inclusive('\n').map(|line| line.trim_start_matches(['>', ' '])).collect();
    }
    // Beside straight quotes, curly ones are a comment's own.
    if !text.is_ascii() && !text.contains('"') {
        text = text.replace(['\u{201c}', '\u{201d}'], "\"");
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        let utf16 =
            |text: &str, unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
        for bytes in [
            b"*filter\r\nCOMMIT\r\r\n".to_vec(),
            b"\xef\xbb\xbf*filter\rCOMMIT\r".to_vec(),
            b"\x1b[01;32m*filter\x1b[0m\nCOMMIT\n".to_vec(),
            utf16("\u{feff}*filter\r\nCOMMIT\r\n", u16::to_le_bytes),
            utf16("\u{feff}*filter\nCOMMIT\n", u16::to_be_bytes),
            utf16("*filter\nCOMMIT\n", u16::to_le_bytes),
        ] {
            assert_eq!(decode(&bytes), "*filter\nCOMMIT\n", "{bytes:?}");
        }
    }
}
