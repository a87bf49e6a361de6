//! Seeded numbers, and random weights in every block format.

use half::{bf16, f16};
use redlite_gguf::BlockType;

/// How much the scales of a matrix's blocks differ, as a share of their mean.
pub(crate) const JITTER: f32 = 0.2;
const INCREMENT: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64. Unlike a library's generator, it gives the same numbers in every release.
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    /// The stream of a seed.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// The stream of a seed and a name. Streams of different names are unrelated.
    pub fn named(seed: u64, name: &str) -> Self {
        Self(name.bytes().fold(Self(seed).bits(), |hash, byte| Self(hash ^ u64::from(byte)).bits()))
    }

    /// The stream as it will be after so many draws of [`bits`](Self::bits).
    pub(crate) fn skip(&self, draws: usize) -> Self {
        Self(self.0.wrapping_add(INCREMENT.wrapping_mul(draws as u64)))
    }

    /// 64 random bits.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(INCREMENT);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// A whole number below `limit`.
    pub fn below(&mut self, limit: usize) -> usize {
        (self.bits() % limit as u64) as usize
    }

    /// A uniform number with mean 0 and standard deviation 1.
    pub fn float(&mut self) -> f32 {
        ((self.bits() >> 40) as f32 / (1 << 23) as f32 - 1.0) * 3f32.sqrt()
    }

    /// Uniform numbers with mean 0 and standard deviation `spread`.
    pub fn floats(&mut self, count: usize, spread: f32) -> Vec<f32> {
        (0..count).map(|_| self.float() * spread).collect()
    }

    /// Token ids below `vocab`.
    pub fn tokens(&mut self, count: usize, vocab: usize) -> Vec<u32> {
        (0..count).map(|_| self.below(vocab) as u32).collect()
    }

    /// Fills a buffer with random bits.
    pub fn fill(&mut self, bytes: &mut [u8]) {
        let (words, rest) = bytes.as_chunks_mut();
        words.iter_mut().for_each(|word| *word = self.bits().to_le_bytes());
        if !rest.is_empty() {
            rest.copy_from_slice(&self.bits().to_le_bytes()[..rest.len()]);
        }
    }
}

/// How a format stores the scale of a block.
enum Scale {
    /// An F16 at this byte, of either sign, as quantizers write it.
    Signed(usize),
    /// An F16 at this byte, then the offset that centres the block: this multiple of the scale.
    WithOffset(usize, f32),
    /// An F16 in the top nibbles of the last four words.
    Scattered,
    /// A power of two in the first byte.
    Exponent,
    /// An E4M3 in each of the first four bytes.
    Quarters,
}

/// Where a format keeps its scale, and the standard deviation of a random block whose scale is 1.
fn scaling(kind: BlockType) -> (Scale, f32) {
    use BlockType::*;
    match kind {
        F32 | F16 | BF16 | F8_E4M3 | I32 => unreachable!("plain numbers have no scale"),
        Q2_0 => (Scale::Signed(0), 1.22),
        Q4_0 => (Scale::Signed(0), 4.61),
        Q4_1 => (Scale::WithOffset(0, -7.5), 4.61),
        Q5_0 => (Scale::Signed(0), 9.23),
        Q5_1 => (Scale::WithOffset(0, -15.5), 9.23),
        Q8_0 => (Scale::Signed(0), 74.0),
        Q2_K => (Scale::WithOffset(80, 1.5), 13.9),
        Q3_K => (Scale::Signed(108), 43.3),
        Q4_K => (Scale::WithOffset(0, 7.5), 258.0),
        Q5_K => (Scale::WithOffset(0, 15.5), 527.0),
        Q6_K => (Scale::Signed(208), 1366.0),
        IQ1_S => (Scale::Signed(0), 7.2),
        IQ1_M => (Scale::Scattered, 7.2),
        IQ2_XXS => (Scale::Signed(0), 53.4),
        IQ2_XS => (Scale::Signed(0), 55.8),
        IQ2_S => (Scale::Signed(0), 56.3),
        IQ3_XXS => (Scale::Signed(0), 142.0),
        IQ3_S => (Scale::Signed(0), 140.0),
        IQ4_NL => (Scale::Signed(0), 67.1),
        IQ4_XS => (Scale::Signed(0), 1247.0),
        MXFP4 => (Scale::Exponent, 2.92),
        NVFP4 => (Scale::Quarters, 2.92),
    }
}

/// The stored bytes of `weights` random weights, with mean 0 and a standard deviation near `spread`.
///
/// Every bit but those of the scales is random. With a `spread` of 0.05 or less, the scales of Q6_K and IQ4_XS
/// are F16 subnormals, as they often are in real files.
pub fn random_blocks(kind: BlockType, weights: usize, spread: f32, random: &mut Random) -> Vec<u8> {
    assert!(weights.is_multiple_of(kind.block_len()), "{weights} weights are not whole blocks of {kind}");
    let mut bytes = vec![0; kind.bytes_for(weights)];
    fill_blocks(kind, &mut bytes, 0.0, spread, JITTER, random);
    bytes
}

/// How far one block moves the stream.
pub(crate) fn draws_per_block(kind: BlockType) -> usize {
    if kind.is_float() {
        return 1;
    }
    let for_scales = match scaling(kind).0 {
        Scale::Signed(_) => 2,
        Scale::Quarters => 5,
        _ => 1,
    };
    kind.block_bytes().div_ceil(8) + for_scales
}

/// Only floats take the `mean`, and only the others the `jitter`.
pub(crate) fn fill_blocks(kind: BlockType, bytes: &mut [u8], mean: f32, spread: f32, jitter: f32, random: &mut Random) {
    for block in bytes.chunks_exact_mut(kind.block_bytes()) {
        match kind {
            BlockType::F32 => block.copy_from_slice(&(mean + random.float() * spread).to_le_bytes()),
            BlockType::F16 => block.copy_from_slice(&f16::from_f32(mean + random.float() * spread).to_le_bytes()),
            BlockType::BF16 => block.copy_from_slice(&bf16::from_f32(mean + random.float() * spread).to_le_bytes()),
            BlockType::F8_E4M3 => block[0] = e4m3(mean + random.float() * spread),
            _ => fill_block(kind, block, spread, jitter, random),
        }
    }
}

fn fill_block(kind: BlockType, block: &mut [u8], spread: f32, jitter: f32, random: &mut Random) {
    random.fill(block);
    let (place, unit_spread) = scaling(kind);
    let scale = spread / unit_spread * (1.0 + jitter * random.float());
    let mut put = |at: usize, value: f32| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
    match place {
        Scale::Signed(at) => put(at, scale.copysign(random.float())),
        Scale::WithOffset(at, ratio) => {
            put(at, scale);
            put(at + 2, scale * ratio);
        }
        Scale::Scattered => {
            let bits = f16::from_f32(scale).to_bits();
            for word in 0..4 {
                let top = &mut block[49 + 2 * word];
                *top = *top & 0x0f | ((bits >> (4 * word)) as u8) << 4;
            }
        }
        Scale::Exponent => block[0] = (scale.log2().round() + 127.0) as u8,
        Scale::Quarters => block[..4].fill_with(|| e4m3(scale * (1.0 + jitter * random.float())).max(1)),
    }
}

/// A near E4M3. Its bits are the high ones of an F16 that is 256 times smaller.
fn e4m3(value: f32) -> u8 {
    let magnitude = (f16::from_f32(value.abs() / 256.0).to_bits() + 0x40) >> 7;
    magnitude.min(0x7e) as u8 | u8::from(value < 0.0) << 7
}
