//! Whether a JPEG file is cut short. Its decoder would fill the rest with grey, or else refuse harmless quirks too.

const MARKER: u8 = 0xFF;
const SCAN: u8 = 0xDA;
const END: u8 = 0xD9;

/// Segments are passed over by their lengths, since a thumbnail inside one has an end of its own.
pub(super) fn is_whole(mut bytes: &[u8]) -> bool {
    let mut has_scan = false;
    while let Some(at) = bytes.iter().position(|&byte| byte == MARKER) {
        bytes = &bytes[at + 1..];
        match *bytes {
            [END, ..] if has_scan => return true,
            // These have no length: an escaped byte, a restart, the start, and filling.
            [0 | 1 | 0xD0..=END | MARKER, ..] => {}
            [kind, high, low, ..] => {
                has_scan |= kind == SCAN;
                bytes = bytes.get(1 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
            }
            _ => break,
        }
    }
    false
}
