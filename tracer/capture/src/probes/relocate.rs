//! Writes this kernel's offsets of each [`SkbField`] into the object's instructions.

use podpath_common::{Layout, SkbField};

/// `goto +0`, which the verifier removes.
const NO_OPERATION: [u8; 8] = [0x05, 0, 0, 0, 0, 0, 0, 0];
const MOVE_CONSTANT: u8 = 0xb7;

/// A field that the kernel lacks reads as zero.
pub fn relocated(object: &[u8], layout: &Layout) -> Vec<u8> {
    let mut object = object.to_vec();
    let markers = SkbField::ALL.map(|field| (field.marker().to_le_bytes(), field));
    // An instruction has 8 bytes, and the sections of code are aligned to that.
    let mut instructions = object.as_chunks_mut::<8>().0.iter_mut();
    while let Some(instruction) = instructions.next() {
        let Some((_, field)) = markers.iter().find(|(marker, _)| marker == instruction) else { continue };
        let Some(load) = instructions.next() else { break };
        *instruction = NO_OPERATION;
        match i16::try_from(field.offset(layout)) {
            Ok(offset) => load[2..4].copy_from_slice(&offset.to_le_bytes()),
            Err(_) => {
                let destination = load[1] & 0x0f;
                *load = [MOVE_CONSTANT, destination, 0, 0, 0, 0, 0, 0];
            }
        }
    }
    object
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marked_load_gets_its_offset_or_becomes_zero_and_no_other_changes() {
        // r3 = *(u64 *)(r6 + 0)
        let load = [0x79, 0x63, 0, 0, 0, 0, 0, 0];
        let [data, nfct] = [SkbField::Data, SkbField::Nfct].map(|field| field.marker().to_le_bytes());
        let layout = Layout { skb_data: 0x1c8, ..Layout::UNKNOWN };
        let (at_data, zero) = ([0x79, 0x63, 0xc8, 1, 0, 0, 0, 0], [0xb7, 3, 0, 0, 0, 0, 0, 0]);
        assert_eq!(
            relocated([data, load, load, nfct, load].as_flattened(), &layout),
            [NO_OPERATION, at_data, load, NO_OPERATION, zero].as_flattened()
        );
    }
}
