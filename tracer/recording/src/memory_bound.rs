//! Estimates the memory that a recording's records will take in an analysis, and fails once that is out of all
//! proportion to the file. Each weight is what the worst content of its kind takes.

use std::io;

use crate::dump_text::{Block, KnownBlocks};
use crate::{DumpText, ReadError};

const ALLOWANCE: u64 = 64 << 20;
const MAX_RATIO: u64 = 2048;

/// Every other event may start a flow, which gets a report.
const EVENT: usize = 2048;
const JSON_OBJECT: usize = 512;
const JSON_VALUE: usize = 64;
/// A rule, a chain or a member of a set.
const STATEMENT: usize = 256;
const WORD: usize = 64;

/// The default is no bound.
#[derive(Default)]
pub struct MemoryBound {
    is_on: bool,
    /// How much of the file has been read.
    pub file_bytes: u64,
    taken: u64,
}

impl MemoryBound {
    pub fn on() -> Self {
        Self { is_on: true, ..Self::default() }
    }

    /// For memory that is free again after this record.
    pub fn has_room(&self, bytes: u64) -> Result<(), ReadError> {
        if !self.is_on || self.taken + bytes <= ALLOWANCE + self.file_bytes * MAX_RATIO {
            return Ok(());
        }
        let why = format!(
            "it decompresses to more than any real recording of its size: its records would take over {} MiB plus \
             {MAX_RATIO} times that size in memory. If you trust the file, set PODPATH_UNBOUNDED=1",
            ALLOWANCE >> 20
        );
        Err(ReadError::Io(io::Error::new(io::ErrorKind::OutOfMemory, why)))
    }

    pub fn add(&mut self, bytes: usize) -> Result<(), ReadError> {
        self.taken = self.taken.saturating_add(bytes as u64);
        self.has_room(0)
    }

    pub fn add_event(&mut self) -> Result<(), ReadError> {
        self.add(EVENT)
    }

    pub fn add_json(&mut self, json: &[u8]) -> Result<(), ReadError> {
        self.add(2 * json.len() + JSON_OBJECT * count(json, b"{") + JSON_VALUE * count(json, b","))
    }

    /// What did not change is parsed only once, unless the later text repeats it.
    pub fn add_rules(&mut self, text: &DumpText, earlier: Option<&DumpText>) -> Result<(), ReadError> {
        if !self.is_on {
            return Ok(());
        }
        let known = KnownBlocks::of(earlier);
        let mut is_taken = vec![false; known.all.len()];
        // Comparing takes time even where it takes no memory.
        self.add(JSON_OBJECT + text.bytes() / 256)?;
        for block in text.0.iter() {
            if known.position(&block.lines).is_none_or(|at| std::mem::replace(&mut is_taken[at], true)) {
                self.add(parsed_size(block))?;
            }
        }
        Ok(())
    }
}

fn parsed_size(block: &Block) -> usize {
    let text = block.lines.as_bytes();
    4 * text.len() + STATEMENT * count(text, b"\n;{") + WORD * count(text, b" \t,|&^")
}

fn count<const N: usize>(text: &[u8], any_of: &[u8; N]) -> usize {
    text.iter().filter(|byte| any_of.iter().any(|wanted| wanted == *byte)).count()
}
