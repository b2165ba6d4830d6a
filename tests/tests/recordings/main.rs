//! `report` and `inspect` on files as they arrive from nodes: in any order, twice, cut short, damaged, or from
//! clocks that disagree.

mod crafted;
mod damage;
mod fixtures;
mod joining;
mod later_releases;
mod sections;
mod without_reasons;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use podpath_lab::Finished;
use podpath_tests::pair::plain;
use serde_json::Value;

const HEADER: u8 = 1;
const SNAPSHOT: u8 = 4;
/// The magic and the version.
const PREAMBLE: usize = 12;

/// A recording, taken apart as docs/recording.md describes it.
struct Parts {
    preamble: Vec<u8>,
    /// Each with its tag.
    frames: Vec<(u8, Vec<u8>)>,
}

impl Parts {
    fn of(file: &Path) -> Result<Self> {
        let bytes = zstd::decode_all(fs::File::open(file)?)?;
        let (preamble, mut rest) = bytes.split_at(PREAMBLE);
        let mut frames = Vec::new();
        while let Some((&[tag, a, b, c, d], after)) = rest.split_first_chunk() {
            let (body, after) = after.split_at(u32::from_le_bytes([a, b, c, d]) as usize);
            frames.push((tag, body.to_vec()));
            rest = after;
        }
        Ok(Self { preamble: preamble.to_vec(), frames })
    }

    fn edit_header(mut self, edit: impl FnOnce(&mut Value) -> Result<()>) -> Result<Self> {
        let (_, body) = self.frames.iter_mut().find(|(tag, _)| *tag == HEADER).context("no header")?;
        let mut header = serde_json::from_slice(body)?;
        edit(&mut header)?;
        *body = serde_json::to_vec(&header)?;
        Ok(self)
    }

    fn bytes(&self) -> Vec<u8> {
        self.frames.iter().fold(self.preamble.clone(), |bytes, (tag, body)| {
            [bytes, frame_head(*tag, body.len()), body.clone()].concat()
        })
    }

    fn write(&self, file: PathBuf) -> Result<PathBuf> {
        fs::write(&file, zstd::encode_all(self.bytes().as_slice(), 1)?)?;
        Ok(file)
    }
}

fn frame_head(tag: u8, length: usize) -> Vec<u8> {
    [&[tag][..], &(length as u32).to_le_bytes()].concat()
}

fn report(files: &[&PathBuf]) -> Result<Finished> {
    plain().report(&files.iter().copied().cloned().collect::<Vec<_>>(), None, &["-o", "json"])
}
