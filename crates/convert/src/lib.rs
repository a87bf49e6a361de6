//! Converts a Hugging Face checkpoint in safetensors to a GGUF file that llama.cpp also loads.

mod checkpoint;
mod error;
mod granitemoe;
mod json;
mod output;
mod tokenizer;
mod weights;

use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::mpsc;

use rayon::prelude::*;
use redlite_gguf::{BlockType, Locate, Writer};

pub use checkpoint::{Directory, is_checkpoint_file};
pub use error::{Error, Fault};

use checkpoint::Checkpoint;
use output::Output;

/// Pieces that are converted together before they are written: some 30 MiB of weights at most.
const PIECES_AT_ONCE: usize = 32;

/// The type of a converted model's matrices. Norms and routers are always F32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Precision {
    #[default]
    Q8_0,
    Bf16,
    F32,
}

impl Precision {
    /// Every precision, the smallest first.
    pub const ALL: [Self; 3] = [Self::Q8_0, Self::Bf16, Self::F32];

    /// The block type of the matrices.
    pub fn block_type(self) -> BlockType {
        match self {
            Self::Q8_0 => BlockType::Q8_0,
            Self::Bf16 => BlockType::BF16,
            Self::F32 => BlockType::F32,
        }
    }

    /// The precision whose block type has this name, in either case.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|precision| precision.block_type().name().eq_ignore_ascii_case(name))
    }

    /// The value of `general.file_type`.
    fn file_type(self) -> u32 {
        match self {
            Self::Q8_0 => 7,
            Self::Bf16 => 32,
            Self::F32 => 0,
        }
    }
}

/// Checks that the `config.json` in a folder describes a model that can be converted. It needs no other file.
pub fn check_config(folder: &Path) -> Result<(), Error> {
    granitemoe::Config::read(folder).map(drop)
}

/// Converts the checkpoint in `folder`. `out` appears only once it is whole, and may replace only a GGUF file.
///
/// `progress` is told the bytes of weights written so far, and their total.
pub fn convert(folder: &Path, out: &Path, precision: Precision, progress: &dyn Fn(u64, u64)) -> Result<(), Error> {
    let config = granitemoe::Config::read(folder)?;
    let checkpoint = Checkpoint::open(folder)?;
    let tensors = config.tensors(&checkpoint, precision.block_type())?;
    let mut metadata = tokenizer::metadata(folder, &config.tokens)?;
    config.describe(&mut metadata);
    metadata.insert("general.file_type", precision.file_type());
    metadata.insert("general.quantization_version", 2u32);

    let output = Output::create(out)?;
    let cannot_write = |error| Fault::Write(error).at(out);
    let directory: Vec<_> = tensors.iter().map(|t| (t.name.clone(), t.kind, t.shape.clone())).collect();
    let mut writer = Writer::new(BufWriter::new(output.file()), &metadata, &directory).map_err(cannot_write)?;
    let total = tensors.iter().map(|t| t.kind.bytes_for(t.shape.iter().product()) as u64).sum();
    let mut done = 0;
    // The disk takes as long as the arithmetic, so each batch is written while the next is converted.
    let mut write = |batch: Vec<Vec<u8>>| {
        batch.iter().try_for_each(|bytes| writer.write_all(bytes)).map_err(cannot_write)?;
        done += batch.iter().map(|bytes| bytes.len() as u64).sum::<u64>();
        progress(done, total);
        Ok(())
    };
    std::thread::scope(|scope| {
        let (converted, batches) = mpsc::sync_channel(1);
        let tensors = &tensors;
        scope.spawn(move || {
            tensors.iter().try_for_each(|tensor| {
                let convert = |pieces: &[_]| pieces.par_iter().map(|rows| tensor.convert(rows)).collect();
                tensor.pieces().chunks(PIECES_AT_ONCE).try_for_each(|pieces| converted.send(convert(pieces)))
            })
        });
        batches.into_iter().try_for_each(|batch: Result<_, Error>| write(batch?))
    })?;
    writer.finish().map_err(cannot_write)?;
    redlite_model::Model::open(output.partial_path()).map_err(|error| Fault::from(error).at(folder))?;
    output.publish()
}
