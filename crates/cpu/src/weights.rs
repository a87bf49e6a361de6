//! The weights that always stay in memory.

use std::sync::atomic::{AtomicU64, Ordering};

use redlite_backend::{Progress, Result};
use redlite_experts::{Buffer, BulkReader, ReadMode};
use redlite_gguf::BlockType;
use redlite_model::{self as model, DeltaNetShape, Floats, Matrix, Model};

use crate::machine::Machine;
use crate::matmul::{ROW_STEP, Weights, pack, packed_row_bytes};
use crate::scratch::zeroed;

/// Each matrix starts on a cache line.
const MATRIX_ALIGN: usize = 64;

/// A matrix in the [`Arena`].
#[derive(Clone, Copy)]
pub(crate) struct Dense {
    pub kind: BlockType,
    pub cols: usize,
    /// Padded with rows of zeros to a multiple of [`ROW_STEP`].
    pub rows: usize,
    offset: usize,
    packed: bool,
}

impl Dense {
    fn bytes(&self) -> usize {
        self.rows * self.with(&[]).row_bytes()
    }

    fn with<'a>(&self, data: &'a [u8]) -> Weights<'a> {
        Weights { kind: self.kind, cols: self.cols, data, packed: self.packed }
    }

    fn new(matrix: &Matrix, pack: bool) -> Self {
        let packed = pack && packed_row_bytes(matrix.kind, matrix.cols).is_some();
        Self { kind: matrix.kind, cols: matrix.cols, rows: matrix.rows.next_multiple_of(ROW_STEP), offset: 0, packed }
    }
}

/// The bytes of dense matrices, together so that huge pages cover them.
pub(crate) struct Arena(Buffer<u8>);

impl Arena {
    pub fn get(&self, matrix: Dense) -> Weights<'_> {
        matrix.with(&self.0[matrix.offset..][..matrix.bytes()])
    }
}

pub(crate) struct Layer {
    pub mixer_norm: Vec<f32>,
    pub mixer: Mixer,
    pub moe_norm: Vec<f32>,
    pub router: Dense,
    pub shared: Option<SharedExpert>,
    /// Its place among the layers with the same kind of mixer.
    pub mixer_index: usize,
}

pub(crate) enum Mixer {
    DeltaNet(DeltaNet),
    Attention(Attention),
}

pub(crate) struct DeltaNet {
    /// Queries, keys and values; the gate; β; α.
    pub inputs: [Dense; 4],
    /// `[tap][channel]`.
    pub conv: Vec<f32>,
    pub decay_bias: Vec<f32>,
    pub decay_rate: Vec<f32>,
    pub norm: Vec<f32>,
    pub output: Dense,
}

pub(crate) struct Attention {
    /// Queries, keys, values and, if there is one, the gate.
    pub inputs: Vec<Dense>,
    pub query_norm: Option<Vec<f32>>,
    pub key_norm: Option<Vec<f32>>,
    pub output: Dense,
}

pub(crate) struct SharedExpert {
    pub scalar_gate: Vec<f32>,
    /// Gate, up and down.
    pub matrices: [Dense; 3],
}

pub(crate) struct Mtp {
    pub embedding_norm: Vec<f32>,
    pub join: Dense,
    pub output_norm: Vec<f32>,
}

/// Everything but the routed experts and the embedding, whose few rows are read when they are needed.
pub(crate) struct Resident {
    pub arena: Arena,
    pub layers: Vec<Layer>,
    pub output_norm: Vec<f32>,
    pub head: Dense,
    pub mtp: Option<Mtp>,
}

impl Resident {
    /// An upper bound on their memory, from the header alone.
    pub fn planned_bytes(model: &Model, pack: bool) -> u64 {
        let matrices = model.layers.iter().flat_map(model::Layer::dense_matrices).chain([&model.head]);
        let matrices = matrices.chain(model.mtp.iter().map(|mtp| &mtp.join));
        let bytes = |matrix: &Matrix| Dense::new(matrix, pack).bytes() + MATRIX_ALIGN;
        matrices.map(bytes).sum::<usize>() as u64 + vector_bytes(model)
    }

    pub fn bytes(&self, model: &Model) -> u64 {
        self.arena.0.len() as u64 + vector_bytes(model)
    }

    pub fn load(mut loader: Loader, progress: Progress) -> Result<Self> {
        let model = loader.model;
        let routers = loader.machine.pool.map(&model.layers, |layer| loader.router(&layer.moe.router));
        let layers = routers.into_iter().enumerate().map(|(number, router)| loader.layer(number, router?));
        let layers = layers.collect::<Result<_>>()?;
        let (head, output_norm) = (loader.place(&model.head), model.output_norm.read(&model.file)?);
        let mtp = model.mtp.as_ref().map(|mtp| loader.mtp(mtp)).transpose()?;
        Ok(Self { arena: loader.read(progress)?, layers, output_norm, head, mtp })
    }
}

fn vector_bytes(model: &Model) -> u64 {
    let per_layer = 4 * model.shape.hidden + DeltaNetShape::TAPS * model.shape.delta_net.channels();
    (model.layers.len() * per_layer * size_of::<f32>()) as u64
}

/// Gives matrices their places, then reads them all in parallel.
pub(crate) struct Loader<'a> {
    model: &'a Model,
    machine: &'a Machine,
    reader: BulkReader,
    /// Whether to pack the matrices that can be.
    pack: bool,
    placed: Vec<(Dense, Source<'a>)>,
    bytes: usize,
}

enum Source<'a> {
    File(&'a Matrix),
    /// A router, already narrowed to BF16.
    Narrowed(Buffer<u8>),
}

impl<'a> Loader<'a> {
    pub fn new(model: &'a Model, machine: &'a Machine, mode: ReadMode, pack: bool) -> Self {
        Self { model, machine, reader: BulkReader::new(model.file.clone(), mode), pack, placed: Vec::new(), bytes: 0 }
    }

    pub fn place(&mut self, matrix: &'a Matrix) -> Dense {
        self.place_from(matrix, Source::File(matrix))
    }

    fn place_from(&mut self, matrix: &Matrix, source: Source<'a>) -> Dense {
        let kind = if matches!(source, Source::Narrowed(_)) { BlockType::BF16 } else { matrix.kind };
        let dense = Dense { kind, offset: self.bytes, ..Dense::new(matrix, self.pack) };
        self.bytes += dense.bytes().next_multiple_of(MATRIX_ALIGN);
        self.placed.push((dense, source));
        dense
    }

    /// Routers are usually BF16 values stored as F32. Kept as BF16 they are the same numbers in half the bytes.
    fn router(&self, matrix: &'a Matrix) -> Result<Source<'a>> {
        if matrix.kind == BlockType::F32 {
            let mut stored = zeroed::<u8>(matrix.bytes())?;
            self.reader.read(matrix, &mut stored)?;
            let weights = stored.as_chunks::<4>().0;
            if weights.iter().fold(0, |low, &weight| low | u32::from_le_bytes(weight) << 16) == 0 {
                let mut halves = zeroed::<u8>(stored.len() / 2)?;
                halves.as_chunks_mut().0.iter_mut().zip(weights).for_each(|(half, w)| *half = [w[2], w[3]]);
                return Ok(Source::Narrowed(halves));
            }
        }
        Ok(Source::File(matrix))
    }

    fn layer(&mut self, number: usize, router: Source<'a>) -> Result<Layer> {
        let model = self.model;
        let (layer, read) = (&model.layers[number], |floats: &Floats| floats.read(&model.file));
        let mixer = match &layer.mixer {
            model::Mixer::DeltaNet(net) => {
                let conv = read(&net.conv)?;
                let by_tap = (0..DeltaNetShape::TAPS).flat_map(|tap| conv[tap..].iter().step_by(DeltaNetShape::TAPS));
                Mixer::DeltaNet(DeltaNet {
                    inputs: [&net.qkv, &net.gate, &net.beta, &net.alpha].map(|matrix| self.place(matrix)),
                    conv: by_tap.copied().collect(),
                    decay_bias: read(&net.decay_bias)?,
                    decay_rate: read(&net.decay_rate)?,
                    norm: read(&net.norm)?,
                    output: self.place(&net.output),
                })
            }
            model::Mixer::Attention(a) => Mixer::Attention(Attention {
                inputs: [&a.query, &a.key, &a.value].into_iter().chain(&a.gate).map(|m| self.place(m)).collect(),
                query_norm: a.query_norm.as_ref().map(read).transpose()?,
                key_norm: a.key_norm.as_ref().map(read).transpose()?,
                output: self.place(&a.output),
            }),
        };
        let router = self.place_from(&layer.moe.router, router);
        let shared = layer.moe.shared.as_ref().map(|shared| {
            let matrices = [&shared.gate, &shared.up, &shared.down].map(|matrix| self.place(matrix));
            read(&shared.scalar_gate).map(|scalar_gate| SharedExpert { scalar_gate, matrices })
        });
        let (mixer_norm, moe_norm) = (read(&layer.mixer_norm)?, read(&layer.moe_norm)?);
        Ok(Layer {
            mixer_norm,
            mixer,
            moe_norm,
            router,
            shared: shared.transpose()?,
            mixer_index: model.mixer_index(number),
        })
    }

    fn mtp(&mut self, mtp: &'a model::Mtp) -> Result<Mtp> {
        let [embedding_norm, output_norm] =
            [&mtp.embedding_norm, &mtp.output_norm].map(|norm| norm.read(&self.model.file));
        Ok(Mtp { embedding_norm: embedding_norm?, join: self.place(&mtp.join), output_norm: output_norm? })
    }

    pub fn read(self, progress: Progress) -> Result<Arena> {
        let mut arena = zeroed::<u8>(self.bytes)?;
        let (mut rest, loaded) = (&mut arena[..], AtomicU64::new(0));
        let tasks = self.placed.into_iter().map(|(dense, source)| {
            (dense, source, rest.split_off_mut(..dense.bytes().next_multiple_of(MATRIX_ALIGN)).expect("it was placed"))
        });
        let results = self.machine.pool.map(tasks, |(dense, source, place)| {
            match source {
                Source::File(matrix) if dense.packed => {
                    let mut stored = zeroed::<u8>(dense.rows * matrix.row_bytes())?;
                    self.reader.read(matrix, &mut stored)?;
                    pack(self.machine.isa, Weights { packed: false, ..dense.with(&stored) }, place);
                }
                Source::File(matrix) => self.reader.read(matrix, place)?,
                Source::Narrowed(bytes) => place[..bytes.len()].copy_from_slice(&bytes),
            }
            let bytes = place.len() as u64;
            progress(loaded.fetch_add(bytes, Ordering::Relaxed) + bytes, self.bytes as u64);
            Ok(())
        });
        results.into_iter().collect::<Result<()>>().map(|()| Arena(arena))
    }
}
