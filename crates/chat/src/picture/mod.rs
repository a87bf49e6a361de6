//! Pictures as their files hold them. Only the header is read until the pixels are needed.

mod formats;
mod jpeg;
mod raster;
mod resize;

use std::fmt;
use std::sync::Arc;

use base64::Engine as _;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD};
use redlite_engine::Pixels;
use sha2::{Digest, Sha256};

use raster::Raster;

/// Above the largest cameras of phones, which have 200 million.
const MOST_PIXELS: u64 = 250_000_000;
/// How many times longer than the other one side may be, as in `transformers`.
const MOST_ASPECT: u64 = 200;

/// Why some bytes are no picture that can be read.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum PictureError {
    #[error("the picture is not a PNG, JPEG, WebP or GIF file; save it as one")]
    Format,
    #[error("the picture is larger than the limit of {} MiB", Picture::MOST_BYTES >> 20)]
    Bytes,
    #[error("the picture has {0}×{1} pixels, above the limit of {limit} million; shrink it", limit = MOST_PIXELS / 1_000_000)]
    Pixels(u64, u64),
    #[error("the picture has {0}×{1} pixels, and one side may be at most {MOST_ASPECT} times the other; crop it")]
    Aspect(u64, u64),
    #[error("the picture is damaged, or of a rare kind: {0}")]
    Damaged(String),
    #[error("the picture's data is not valid base64")]
    Base64,
}

/// A PNG, JPEG, WebP or GIF file. It is cheap to clone, and equal to another of the same bytes.
#[derive(Clone)]
pub struct Picture(Arc<Encoded>);

struct Encoded {
    bytes: Vec<u8>,
    hash: [u8; 32],
    /// Pixels across and down, once it is upright.
    size: [usize; 2],
    /// The most that its decoder holds.
    decoding_bytes: u64,
}

impl Picture {
    /// Of a file.
    pub const MOST_BYTES: usize = 64 << 20;
    /// In a conversation.
    pub const MOST_COUNT: usize = 2000;

    /// Reads a file's header, and checks it against the limits.
    pub fn new(bytes: Vec<u8>) -> Result<Self, PictureError> {
        if bytes.len() > Self::MOST_BYTES {
            return Err(PictureError::Bytes);
        }
        let layout = formats::open(&bytes)?.layout;
        let [width, height] = layout.upright_size().map(|side| side as u64);
        if width * height > MOST_PIXELS {
            return Err(PictureError::Pixels(width, height));
        }
        if width.max(height) > MOST_ASPECT * width.min(height) || width == 0 {
            return Err(PictureError::Aspect(width, height));
        }
        let (hash, decoding_bytes) =
            (Sha256::digest(&bytes).into(), layout.copies * width * height * layout.channels as u64);
        Ok(Self(Arc::new(Encoded { bytes, hash, size: layout.upright_size(), decoding_bytes })))
    }

    /// The same for a file in base64, with or without padding and line breaks, and in either alphabet.
    pub fn from_base64(text: &str) -> Result<Self, PictureError> {
        let text = text.trim().trim_end_matches('=');
        let respelled = |_| {
            let letters = text.bytes().filter(|letter| !letter.is_ascii_whitespace());
            let standard = letters.map(|letter| match letter {
                b'-' => b'+',
                b'_' => b'/',
                other => other,
            });
            BASE64_STANDARD_NO_PAD.decode(standard.collect::<Vec<_>>())
        };
        Self::new(BASE64_STANDARD_NO_PAD.decode(text).or_else(respelled).map_err(|_| PictureError::Base64)?)
    }

    /// The file, as it was given.
    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// The same in base64.
    pub fn to_base64(&self) -> String {
        BASE64_STANDARD.encode(self.bytes())
    }

    /// Pixels across and down, once it has been turned as the camera says.
    pub fn size(&self) -> [usize; 2] {
        self.0.size
    }

    /// Decodes it, to find damage beyond the header.
    pub(crate) fn check(&self) -> Result<(), PictureError> {
        self.decode().map(drop)
    }

    pub(crate) fn decoding_bytes(&self) -> u64 {
        self.0.decoding_bytes
    }

    fn decode(&self) -> Result<Raster, PictureError> {
        let opened = formats::open(self.bytes())?;
        Ok(Raster { layout: opened.layout, samples: opened.samples()? })
    }
}

impl Pixels for Picture {
    fn hash(&self) -> [u8; 32] {
        self.0.hash
    }

    fn working_bytes(&self, [width, height]: [usize; 2]) -> u64 {
        self.0.decoding_bytes + (3 * width * (self.0.size[1] + 2 * height)) as u64
    }

    fn resized(&self, size: [usize; 2]) -> Result<Vec<u8>, String> {
        Ok(resize::bicubic(&self.decode().map_err(|error| error.to_string())?, size))
    }
}

impl PartialEq for Picture {
    fn eq(&self, other: &Self) -> bool {
        self.0.hash == other.0.hash
    }
}

impl Eq for Picture {}

impl std::hash::Hash for Picture {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        state.write(&self.0.hash);
    }
}

impl fmt::Debug for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Picture of {}×{} pixels", self.0.size[0], self.0.size[1])
    }
}
