//! Decodes every block format, exactly: f64 holds each stored weight without rounding.

mod grids;
mod plain;
mod super_blocks;

use redlite_gguf::BlockType;

/// The weights that whole blocks hold.
pub fn decode(kind: BlockType, stored: &[u8]) -> Vec<f64> {
    let mut weights = vec![0.0; stored.len() / kind.block_bytes() * kind.block_len()];
    decode_into(kind, stored, &mut weights);
    weights
}

/// Decodes whole blocks into a buffer that has room for exactly their weights.
pub fn decode_into(kind: BlockType, stored: &[u8], weights: &mut [f64]) {
    assert!(weights.len().is_multiple_of(kind.block_len()) && stored.len() == kind.bytes_for(weights.len()));
    match kind {
        BlockType::F32 => each(stored, weights, |b, [w]| *w = f32::from_le_bytes(*b).into()),
        BlockType::I32 => each(stored, weights, |b, [w]| *w = i32::from_le_bytes(*b).into()),
        BlockType::F16 => each(stored, weights, |b: &[u8; 2], [w]| *w = f16(b)),
        BlockType::BF16 => each(stored, weights, |&[low, high], [w]| *w = f32::from_le_bytes([0, 0, low, high]).into()),
        BlockType::F8_E4M3 => each(stored, weights, |&[byte], [w]| *w = e4m3(byte)),
        BlockType::Q2_0 => each(stored, weights, plain::q2_0),
        BlockType::Q4_0 => each(stored, weights, plain::q4_0),
        BlockType::Q4_1 => each(stored, weights, plain::q4_1),
        BlockType::Q5_0 => each(stored, weights, plain::q5_0),
        BlockType::Q5_1 => each(stored, weights, plain::q5_1),
        BlockType::Q8_0 => each(stored, weights, plain::q8_0),
        BlockType::IQ4_NL => each(stored, weights, plain::iq4_nl),
        BlockType::MXFP4 => each(stored, weights, plain::mxfp4),
        BlockType::NVFP4 => each(stored, weights, plain::nvfp4),
        BlockType::Q2_K => each(stored, weights, super_blocks::q2_k),
        BlockType::Q3_K => each(stored, weights, super_blocks::q3_k),
        BlockType::Q4_K => each(stored, weights, super_blocks::q4_k),
        BlockType::Q5_K => each(stored, weights, super_blocks::q5_k),
        BlockType::Q6_K => each(stored, weights, super_blocks::q6_k),
        BlockType::IQ4_XS => each(stored, weights, super_blocks::iq4_xs),
        BlockType::IQ1_S => each(stored, weights, grids::iq1_s),
        BlockType::IQ1_M => each(stored, weights, grids::iq1_m),
        BlockType::IQ2_XXS => each(stored, weights, grids::iq2_xxs),
        BlockType::IQ2_XS => each(stored, weights, grids::iq2_xs),
        BlockType::IQ2_S => each(stored, weights, grids::iq2_s),
        BlockType::IQ3_XXS => each(stored, weights, grids::iq3_xxs),
        BlockType::IQ3_S => each(stored, weights, grids::iq3_s),
    }
}

fn each<const BYTES: usize, const LEN: usize>(
    stored: &[u8],
    weights: &mut [f64],
    block: impl Fn(&[u8; BYTES], &mut [f64; LEN]),
) {
    stored.as_chunks().0.iter().zip(weights.as_chunks_mut().0).for_each(|(stored, weights)| block(stored, weights));
}

/// The numbered groups of `LEN` weights in a block.
fn groups<const LEN: usize>(weights: &mut [f64]) -> impl Iterator<Item = (usize, &mut [f64; LEN])> {
    weights.as_chunks_mut().0.iter_mut().enumerate()
}

/// Sets each weight from its index.
#[inline(always)]
fn fill<const LEN: usize>(weights: &mut [f64; LEN], weight: impl Fn(usize) -> f64) {
    weights.iter_mut().enumerate().for_each(|(i, w)| *w = weight(i));
}

/// `count` bits of `value`, from bit `first` up.
#[inline(always)]
fn bits(value: impl Into<u32>, first: usize, count: usize) -> i32 {
    (value.into() >> first & ((1 << count) - 1)) as i32
}

/// Field `index` of a little-endian run of fields of `width` bits, which must divide 8.
#[inline(always)]
fn field(bytes: &[u8], index: usize, width: usize) -> i32 {
    bits(bytes[index * width / 8], index * width % 8, width)
}

fn u16_at(bytes: &[u8], at: usize) -> u16 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]])
}

fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

/// The F16 that `bytes` starts with.
fn f16(bytes: &[u8]) -> f64 {
    half::f16::from_bits(u16_at(bytes, 0)).to_f64_const()
}

/// A sign, four bits of exponent with a bias of 7, and three of fraction. It has no infinities.
fn e4m3(byte: u8) -> f64 {
    let magnitude = match (bits(byte, 3, 4), bits(byte, 0, 3)) {
        (15, 7) => f64::NAN,
        (0, fraction) => f64::from(fraction) / 512.0,
        (exponent, fraction) => f64::from((8 + fraction) << exponent) / 1024.0,
    };
    if byte < 128 { magnitude } else { -magnitude }
}
