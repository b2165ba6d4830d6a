//! Decompresses a file if it is gzip, and fails once the output is out of all proportion to the input.

use std::io::{self, BufRead, BufReader, Read, Take};

use flate2::bufread::MultiGzDecoder;

pub const MAGIC: [u8; 2] = [0x1f, 0x8b];
/// A file may decompress to this much, plus `MAX_RATIO` times its size.
pub const ALLOWANCE: u64 = 64 << 20;
pub const MAX_RATIO: u64 = 256;
const BUFFER: usize = 256 << 10;

pub fn decompressed(source: impl Read + 'static) -> io::Result<Box<dyn Read>> {
    let mut source = BufReader::with_capacity(BUFFER, source);
    if !source.fill_buf()?.starts_with(&MAGIC) {
        return Ok(Box::new(source));
    }
    let decoder = MultiGzDecoder::new(source.take(u64::MAX));
    Ok(Box::new(BufReader::with_capacity(BUFFER, Bounded { decoder, bytes: 0 })))
}

struct Bounded<R> {
    /// The `Take` counts the bytes that were consumed.
    decoder: MultiGzDecoder<Take<R>>,
    bytes: u64,
}

impl<R: BufRead> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.decoder.read(buffer)?;
        self.bytes += count as u64;
        let consumed = u64::MAX - self.decoder.get_ref().limit();
        if self.bytes > ALLOWANCE + consumed * MAX_RATIO {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        Ok(count)
    }
}
