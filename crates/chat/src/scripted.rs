//! A model that says what it is told to, for testing what is built on [`Chat`](crate::Chat).

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use redlite_engine::scripted::Scripted;

use crate::Tokenizer;

/// How a scripted text is cut into tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pieces {
    /// As the tokenizer cuts it, with special tokens.
    Tokens,
    /// One token for each byte, tags included.
    Bytes,
}

/// A model that answers any prompt with `text` and then ends its turn. No prompt may end as `text` starts.
pub fn saying(tokenizer: &Tokenizer, text: &str, pieces: Pieces) -> Scripted {
    let ids = 0..tokenizer.vocabulary() as u32;
    let byte_token = |byte: u8| ids.clone().find(|&id| tokenizer.spelling(id) == [byte]);
    let mut script = match pieces {
        Pieces::Tokens => tokenizer.encode(text),
        Pieces::Bytes => text.bytes().filter_map(byte_token).collect(),
    };
    script.extend(tokenizer.end_tokens().last());
    Scripted::new(tokenizer.vocabulary(), move |history| next_of(&script, history))
}

/// The token of `script` that follows the longest start of it with which `history` ends.
pub fn next_of(script: &[u32], history: &[u32]) -> u32 {
    script[(0..script.len()).rfind(|&said| history.ends_with(&script[..said])).unwrap_or(0)]
}

/// A PNG file of noise, so that it is about as large as its pixels.
pub fn noise(width: u32, height: u32, seed: u64) -> Vec<u8> {
    let (mut pixels, mut file) = (vec![0; 3 * width as usize * height as usize], Vec::new());
    Xoshiro256PlusPlus::seed_from_u64(seed).fill(&mut pixels[..]);
    let mut encoder = png::Encoder::new(&mut file, width, height);
    encoder.set_color(png::ColorType::Rgb);
    encoder.write_header().and_then(|mut writer| writer.write_image_data(&pixels)).expect("it has that size");
    file
}
