//! Parses a JSON record, but not one that is made to take far more memory than its length.

use serde::de::DeserializeOwned;

use crate::ReadError;
use crate::memory_bound::MemoryBound;
use crate::reader::damaged;

/// No object that podpath writes is this short, and an empty one takes a hundred times its length once parsed.
const MIN_OBJECT: usize = 16;

pub fn parse<T: DeserializeOwned>(body: &[u8], bound: &mut MemoryBound) -> Result<T, ReadError> {
    let max_objects = body.len() / MIN_OBJECT + 16;
    // Counting all braces is much faster than leaving out those in strings, and is nearly always enough.
    let braces = body.iter().filter(|&&byte| byte == b'{').count();
    if braces > max_objects && objects_in(body) > max_objects {
        return Err(damaged("a record is full of empty parts"));
    }
    bound.add_json(body)?;
    serde_json::from_slice(body).map_err(damaged)
}

fn objects_in(json: &[u8]) -> usize {
    let (mut objects, mut in_string, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b'{' if !in_string => objects += 1,
            _ => {}
        }
    }
    objects
}
