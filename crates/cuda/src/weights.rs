//! Where the dense weights lie on the device.

use redlite_gguf::BlockType;
use redlite_model::{ExpertTensor, Floats, Layer, Matrix, Mixer, Model, RoutedExperts};

use crate::abi::{Ptr, TILE_ROWS};
use crate::image::{ALIGN, Image};

/// A matrix in its file's format.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    /// For a routed expert, the offset within the expert.
    pub address: u64,
    pub kind: BlockType,
    pub rows: usize,
    pub cols: usize,
}

impl Stored {
    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(TILE_ROWS)
    }
}

/// Where the outputs of each of some matrices with one input start in a token's row, and last that row's length.
pub fn columns(matrices: &[Stored]) -> Vec<usize> {
    (0..=matrices.len()).map(|count| matrices[..count].iter().map(Stored::tiles).sum::<usize>() * TILE_ROWS).collect()
}

/// The same matrices, with neighbours of one type as one wherever that leaves their outputs in place.
pub fn joined(matrices: &[Stored]) -> Vec<Stored> {
    let mut joined: Vec<Stored> = Vec::new();
    for matrix in matrices {
        let continues = |last: &&mut Stored| {
            let end = last.address + (last.rows * last.kind.bytes_for(last.cols)) as u64;
            (last.kind, end) == (matrix.kind, matrix.address) && last.rows.is_multiple_of(TILE_ROWS)
        };
        match joined.last_mut().filter(continues) {
            Some(last) => last.rows += matrix.rows,
            None => joined.push(*matrix),
        }
    }
    joined
}

#[derive(Debug)]
pub enum MixerWeights {
    DeltaNet { conv: Ptr<f32>, decay_bias: Ptr<f32>, decay_rate: Ptr<f32>, norm: Ptr<f32> },
    Attention { query_norm: Ptr<f32>, key_norm: Ptr<f32> },
}

#[derive(Debug)]
pub struct LayerWeights {
    /// Layers with the same kind of mixer before this one.
    pub mixer_index: usize,
    pub mixer_norm: Ptr<f32>,
    /// DeltaNet: qkv, gate, β, α. Attention: query, key, value, and the gate if there is one.
    pub inputs: Vec<Stored>,
    pub mixer: MixerWeights,
    pub output: Stored,
    pub moe_norm: Ptr<f32>,
    /// The router, then the shared expert's scalar gate, gate and up if there is one.
    pub router: Vec<Stored>,
    /// Gate and up of a routed expert, then of the shared one.
    pub up: Vec<Stored>,
    /// Down of a routed expert, then of the shared one.
    pub down: Vec<Stored>,
    /// Null for a layer that is not steered.
    pub steering: Ptr<f32>,
}

/// What an MTP head has beside its layer.
#[derive(Clone, Copy, Debug)]
pub struct MtpWeights {
    pub embedding_norm: Ptr<f32>,
    pub join: Stored,
    pub output_norm: Ptr<f32>,
}

#[derive(Debug)]
pub struct DenseWeights {
    pub embedding: Stored,
    pub layers: Vec<LayerWeights>,
    pub output_norm: Ptr<f32>,
    pub head: Stored,
    pub mtp: Option<MtpWeights>,
}

/// Bytes from one of a layer's routed experts to the next. Each is its gate, up and down matrices.
pub fn expert_stride(experts: &RoutedExperts) -> u64 {
    expert_parts(experts)[2].address + padded(&experts.down)
}

fn padded(tensor: &ExpertTensor) -> u64 {
    tensor.bytes().next_multiple_of(ALIGN) as u64
}

pub fn expert_parts(experts: &RoutedExperts) -> [Stored; 3] {
    let mut end = 0;
    experts.tensors().map(|tensor| {
        let address = end;
        end += padded(tensor);
        Stored { address, kind: tensor.kind, rows: tensor.rows, cols: tensor.cols }
    })
}

/// Adds weights to an image that will lie at `start`.
pub struct Placer {
    pub image: Image,
    start: u64,
    exact: bool,
}

impl Placer {
    pub fn new(start: u64, exact: bool) -> Self {
        Self { image: Image::default(), start, exact }
    }

    /// The tensor cores round F32 weights to F16 anyway, so unless the run is exact they are kept so.
    pub fn matrix(&mut self, matrix: &Matrix) -> Stored {
        let narrow = matrix.kind == BlockType::F32 && !self.exact;
        let address = self.start + self.image.add(&matrix.extents, narrow);
        Stored {
            address,
            kind: if narrow { BlockType::F16 } else { matrix.kind },
            rows: matrix.rows,
            cols: matrix.cols,
        }
    }

    fn row(&mut self, floats: &Floats, cols: usize) -> Stored {
        let address = self.start + self.image.add_floats(floats, !self.exact);
        Stored { address, kind: if self.exact { BlockType::F32 } else { BlockType::F16 }, rows: 1, cols }
    }

    fn floats(&mut self, floats: &Floats) -> Ptr<f32> {
        Ptr::new(self.start + self.image.add_floats(floats, false))
    }

    fn matrices<'a>(&mut self, matrices: impl IntoIterator<Item = &'a Matrix>) -> Vec<Stored> {
        matrices.into_iter().map(|matrix| self.matrix(matrix)).collect()
    }

    fn layer(&mut self, layer: &Layer, mixer_index: usize) -> LayerWeights {
        let (inputs, mixer, output) = match &layer.mixer {
            Mixer::DeltaNet(net) => {
                let [conv, decay_bias, decay_rate, norm] =
                    [&net.conv, &net.decay_bias, &net.decay_rate, &net.norm].map(|floats| self.floats(floats));
                let inputs = self.matrices([&net.qkv, &net.gate, &net.beta, &net.alpha]);
                (inputs, MixerWeights::DeltaNet { conv, decay_bias, decay_rate, norm }, &net.output)
            }
            Mixer::Attention(a) => {
                let [query_norm, key_norm] =
                    [&a.query_norm, &a.key_norm].map(|norm| norm.as_ref().map_or(Ptr::NULL, |norm| self.floats(norm)));
                let inputs = self.matrices([&a.query, &a.key, &a.value].into_iter().chain(&a.gate));
                (inputs, MixerWeights::Attention { query_norm, key_norm }, &a.output)
            }
        };
        let [gate, up, down] = expert_parts(&layer.moe.routed);
        let (mut router, mut up, mut down) = (self.matrices([&layer.moe.router]), vec![gate, up], vec![down]);
        if let Some(shared) = &layer.moe.shared {
            router.push(self.row(&shared.scalar_gate, layer.moe.router.cols));
            up.extend(self.matrices([&shared.gate, &shared.up]));
            router.extend(&up[2..]);
            down.push(self.matrix(&shared.down));
        }
        let (mixer_norm, moe_norm) = (self.floats(&layer.mixer_norm), self.floats(&layer.moe_norm));
        let output = self.matrix(output);
        let steering =
            layer.steering.as_ref().map_or(Ptr::NULL, |floats| Ptr::new(self.start + self.image.add_given(floats)));
        LayerWeights { mixer_index, mixer_norm, inputs, mixer, output, moe_norm, router, up, down, steering }
    }

    pub fn model(&mut self, model: &Model) -> DenseWeights {
        let embedding = self.matrix(&model.embedding);
        let layers = model.layers.iter().enumerate();
        DenseWeights {
            embedding,
            layers: layers.map(|(number, layer)| self.layer(layer, model.mixer_index(number))).collect(),
            output_norm: self.floats(&model.output_norm),
            head: if model.head == model.embedding { embedding } else { self.matrix(&model.head) },
            mtp: model.mtp.as_ref().map(|mtp| MtpWeights {
                embedding_norm: self.floats(&mtp.embedding_norm),
                join: self.matrix(&mtp.join),
                output_norm: self.floats(&mtp.output_norm),
            }),
        }
    }
}
