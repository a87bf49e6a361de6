//! Where the dense weights lie on the device.

use std::f64::consts::TAU;

use redlite_backend::NO_GPU_KERNELS;
use redlite_gguf::BlockType;
use redlite_model::{
    Activation, Attention, AttentionShape, Block, DeltaNet, DeltaNetShape, Floats, GatedStreams, HyperConnection,
    IndexerShape, Matrix, Model, Moe, NGrams, Op, Rope, Weighting,
};

use crate::abi::{self, Frequency, Ptr, WEIGHTING_SOFTMAX};
use crate::image::Image;
use crate::stored::{Stored, expert_parts};

/// The products before and after a mixer.
#[derive(Debug)]
pub struct Projections {
    pub inputs: Vec<Stored>,
    pub output: Stored,
}

#[derive(Debug)]
pub struct AttentionWeights {
    pub shape: AttentionShape,
    /// The inputs are the query, key and value, and the gate if there is one.
    pub projections: Projections,
    pub query_norm: Ptr<f32>,
    pub key_norm: Ptr<f32>,
    /// Of the query, key, value and output. Like the norms and the sinks, each is null if there is none.
    pub biases: [Ptr<f32>; 4],
    pub sinks: Ptr<f32>,
    pub frequencies: Ptr<Frequency>,
    pub indexer: Option<IndexerWeights>,
}

#[derive(Clone, Copy, Debug)]
pub struct IndexerWeights {
    pub shape: IndexerShape,
    pub query_and_key: [Stored; 2],
    pub query_norm: Ptr<f32>,
    pub key_norm: Ptr<f32>,
}

#[derive(Debug)]
pub struct NGramWeights {
    /// The type of the table, which stays on disk.
    pub kind: BlockType,
    pub scale: Ptr<f32>,
    pub key_and_value: [Stored; 2],
    pub key_norm: Ptr<f32>,
    pub conv_norm: Ptr<f32>,
    pub conv: Ptr<f32>,
    pub taps: usize,
    pub dilation: usize,
    pub history: usize,
}

impl NGramWeights {
    /// Some tokens' rows of the table, each token's joined as one.
    pub fn rows(&self, address: u64, tokens: usize) -> Stored {
        Stored { scales: self.scale, ..Stored::new(address, self.kind, tokens, self.key_and_value[0].cols) }
    }
}

#[derive(Debug)]
pub struct HyperWeights {
    /// Down, then inject if there is one.
    pub down: Vec<Stored>,
    pub up: Stored,
}

#[derive(Debug)]
pub struct DeltaNetWeights {
    pub shape: DeltaNetShape,
    /// The inputs are qkv, the gate, β and α.
    pub projections: Projections,
    pub conv: Ptr<f32>,
    pub decay_bias: Ptr<f32>,
    pub decay_rate: Ptr<f32>,
    pub norm: Ptr<f32>,
}

#[derive(Debug)]
pub struct FfnWeights {
    pub gate_and_up: [Stored; 2],
    pub down: Stored,
    pub activation: abi::Activation,
}

#[derive(Debug)]
pub struct MoeWeights {
    /// How many mixtures come before it.
    pub number: usize,
    pub top_k: usize,
    pub weighting: i32,
    pub activation: abi::Activation,
    /// The router, then the shared expert's scalar gate, gate and up if there is one.
    pub router: Vec<Stored>,
    /// Gate and up of a routed expert, then of the shared one.
    pub up: Vec<Stored>,
    /// Down of a routed expert, then of the shared one.
    pub down: Vec<Stored>,
    /// Null if there is none.
    pub router_bias: Ptr<f32>,
    /// Of the routed experts' gate, up and down, as `[expert][row]`; or null.
    pub biases: [Ptr<f32>; 3],
}

impl MoeWeights {
    /// How many routed experts it has.
    pub fn experts(&self) -> usize {
        self.router[0].rows
    }

    /// The experts that a token uses, with the shared one.
    pub fn places(&self) -> usize {
        self.top_k + self.down.len() - 1
    }

    /// 0 without a shared expert.
    pub fn shared_width(&self) -> usize {
        self.down.get(1).map_or(0, |shared| shared.cols)
    }

    /// That of the wider kind of expert.
    pub fn width(&self) -> usize {
        self.down[0].cols.max(self.shared_width())
    }
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "a model has only one for each block")]
pub enum OpWeights {
    Attention(AttentionWeights),
    DeltaNet(DeltaNetWeights),
    Ffn(FfnWeights),
    Moe(MoeWeights),
    NGrams(NGramWeights),
    Steer(Ptr<f32>),
}

#[derive(Debug)]
pub struct BlockWeights {
    /// Null if it has none.
    pub norm: Ptr<f32>,
    pub hyper: Option<HyperWeights>,
    pub op: OpWeights,
    pub scale: f32,
}

/// What an MTP head has beside its blocks.
#[derive(Debug)]
pub struct MtpWeights {
    pub embedding_norm: Ptr<f32>,
    pub join: Stored,
    pub output_norm: Ptr<f32>,
    pub output_hyper: Option<HyperWeights>,
}

#[derive(Debug)]
pub struct DenseWeights {
    pub embedding: Stored,
    pub blocks: Vec<BlockWeights>,
    pub output_norm: Ptr<f32>,
    pub output_hyper: Option<HyperWeights>,
    pub head: Stored,
    pub mtp: Option<MtpWeights>,
}

impl DenseWeights {
    pub fn moes(&self) -> impl Iterator<Item = &MoeWeights> {
        self.blocks.iter().filter_map(|block| if let OpWeights::Moe(moe) = &block.op { Some(moe) } else { None })
    }
}

fn constants_of(activation: Activation) -> abi::Activation {
    match activation {
        Activation::SwiGlu => abi::Activation { limit: f32::INFINITY, slope: 1.0, offset: 0.0 },
        Activation::LimitedSwiGlu(limit) => abi::Activation { limit, slope: 1.0, offset: 0.0 },
        Activation::ClampedSwiGlu => {
            abi::Activation { limit: Activation::LIMIT, slope: Activation::SLOPE, offset: 1.0 }
        }
    }
}

fn weighting_code(weighting: Weighting) -> i32 {
    match weighting {
        Weighting::Softmax => WEIGHTING_SOFTMAX as i32,
        Weighting::Sigmoid | Weighting::SqrtSoftplus => unreachable!("{NO_GPU_KERNELS}"),
    }
}

/// Adds weights to an image that will lie at `start`.
pub struct Placer {
    pub image: Image,
    start: u64,
    exact: bool,
    /// Blocks with one position encoding share its frequencies.
    ropes: Vec<(Rope, Ptr<Frequency>)>,
}

impl Placer {
    pub fn new(start: u64, exact: bool) -> Self {
        Self { image: Image::default(), start, exact, ropes: Vec::new() }
    }

    /// The tensor cores round F32 weights to F16 anyway, so unless the run is exact they are kept so.
    pub fn matrix(&mut self, matrix: &Matrix) -> Stored {
        let narrow = matrix.kind == BlockType::F32 && !self.exact;
        let address = self.start + self.image.add(&matrix.extents, narrow);
        let stored = Stored::new(address, if narrow { BlockType::F16 } else { matrix.kind }, matrix.rows, matrix.cols);
        Stored { scales: self.optional(&matrix.scale), ..stored }
    }

    /// The same for a matrix that is stored whole, with zeros after each row up to a multiple of 32.
    pub fn padded(&mut self, matrix: &Matrix) -> Stored {
        let (narrow, cols) = (matrix.kind == BlockType::F32 && !self.exact, matrix.cols.next_multiple_of(32));
        let kind = if narrow { BlockType::F16 } else { matrix.kind };
        if cols == matrix.cols {
            return self.matrix(matrix);
        }
        let row_bytes = [matrix.row_bytes(), kind.bytes_for(matrix.cols), kind.bytes_for(cols)];
        Stored::new(self.start + self.image.add_padded(matrix.extents[0], row_bytes), kind, matrix.rows, cols)
    }

    fn row(&mut self, floats: &Floats, cols: usize) -> Stored {
        let address = self.start + self.image.add_floats(floats, !self.exact);
        Stored::new(address, if self.exact { BlockType::F32 } else { BlockType::F16 }, 1, cols)
    }

    pub fn floats(&mut self, floats: &Floats) -> Ptr<f32> {
        Ptr::new(self.start + self.image.add_floats(floats, false))
    }

    fn matrices<'a>(&mut self, matrices: impl IntoIterator<Item = &'a Matrix>) -> Vec<Stored> {
        matrices.into_iter().map(|matrix| self.matrix(matrix)).collect()
    }

    pub fn optional(&mut self, floats: &Option<Floats>) -> Ptr<f32> {
        floats.as_ref().map_or(Ptr::NULL, |floats| self.floats(floats))
    }

    fn frequencies(&mut self, rope: Rope) -> Ptr<Frequency> {
        if let Some(&(_, placed)) = self.ropes.iter().find(|known| known.0 == rope) {
            return placed;
        }
        let frequency = |(pair, radians)| Frequency { turns: radians / TAU, axis: rope.axis(pair) as u64 };
        let turns: Vec<_> = rope.frequencies().into_iter().enumerate().map(frequency).collect();
        let placed = Ptr::new(self.start + self.image.add_given(&turns));
        self.ropes.push((rope, placed));
        placed
    }

    fn attention(&mut self, attention: &Attention) -> AttentionWeights {
        let Attention { shape, gate, query_norm, key_norm, .. } = attention;
        let [query, key, value, output] = attention.linears().map(|linear| &linear.matrix);
        let inputs = self.matrices([query, key, value].into_iter().chain(gate));
        AttentionWeights {
            shape: *shape,
            projections: Projections { inputs, output: self.matrix(output) },
            query_norm: self.optional(query_norm),
            key_norm: self.optional(key_norm),
            biases: attention.linears().map(|linear| self.optional(&linear.bias)),
            sinks: self.optional(&attention.sinks),
            frequencies: self.frequencies(shape.rope),
            indexer: attention.indexer.as_ref().map(|indexer| IndexerWeights {
                shape: indexer.shape,
                query_and_key: [&indexer.query, &indexer.key].map(|matrix| self.matrix(matrix)),
                query_norm: self.floats(&indexer.query_norm),
                key_norm: self.floats(&indexer.key_norm),
            }),
        }
    }

    fn ngrams(&mut self, ngrams: &NGrams) -> NGramWeights {
        let [key_norm, conv_norm, conv] =
            [&ngrams.key_norm, &ngrams.conv_norm, &ngrams.conv].map(|floats| self.floats(floats));
        let key_and_value = [&ngrams.key, &ngrams.value].map(|matrix| self.matrix(matrix));
        let (kind, taps, dilation, history) = (ngrams.table.kind, ngrams.taps, ngrams.dilation(), ngrams.history());
        let scale = self.optional(&ngrams.table.scale);
        NGramWeights { kind, scale, key_and_value, key_norm, conv_norm, conv, taps, dilation, history }
    }

    fn hyper(&mut self, hyper: &Option<HyperConnection>) -> Option<HyperWeights> {
        let GatedStreams { down, up, inject } = hyper.as_ref()?.gated().expect(NO_GPU_KERNELS);
        Some(HyperWeights { down: self.matrices([down].into_iter().chain(inject)), up: self.matrix(up) })
    }

    fn delta_net(&mut self, net: &DeltaNet) -> DeltaNetWeights {
        let [conv, decay_bias, decay_rate, norm] =
            [&net.conv[0], &net.decay_bias, &net.decay_rate, &net.norm].map(|floats| self.floats(floats));
        let inputs = self.matrices(net.inputs());
        let projections = Projections { inputs, output: self.matrix(&net.output) };
        DeltaNetWeights { shape: net.shape, projections, conv, decay_bias, decay_rate, norm }
    }

    fn moe(&mut self, moe: &Moe, number: usize) -> MoeWeights {
        let mut parts = expert_parts(&moe.routed);
        for (part, tensor) in parts.iter_mut().zip(moe.routed.tensors()) {
            part.scales = self.optional(&tensor.scales);
        }
        let [gate, up, down] = parts;
        let (mut router, mut up, mut down) = (self.matrices([&moe.router.matrix]), vec![gate, up], vec![down]);
        if let Some(shared) = &moe.shared {
            assert_eq!(shared.ffn.activation, moe.activation, "one launch serves both kinds of expert");
            router.push(self.row(shared.scalar_gate.as_ref().expect(NO_GPU_KERNELS), moe.router.matrix.cols));
            up.extend(self.matrices([&shared.ffn.gate, &shared.ffn.up]));
            router.extend(&up[2..]);
            down.push(self.matrix(&shared.ffn.down));
        }
        let (weighting, activation) = (weighting_code(moe.router.weighting), constants_of(moe.activation));
        let router_bias = self.optional(&moe.router.bias);
        let biases = moe.biases.as_ref().map_or([Ptr::NULL; 3], |all| all.each_ref().map(|part| self.floats(part)));
        MoeWeights { number, top_k: moe.router.top_k, weighting, activation, router, up, down, router_bias, biases }
    }

    fn block(&mut self, block: &Block, earlier_moes: usize) -> BlockWeights {
        let op = match &block.op {
            Op::Attention(attention) => OpWeights::Attention(self.attention(attention)),
            Op::DeltaNet(net) => OpWeights::DeltaNet(self.delta_net(net)),
            Op::Latent(_) => unreachable!("{NO_GPU_KERNELS}"),
            Op::Ffn(ffn) => {
                let [gate, up, down] = ffn.matrices().map(|matrix| self.matrix(matrix));
                OpWeights::Ffn(FfnWeights { gate_and_up: [gate, up], down, activation: constants_of(ffn.activation) })
            }
            Op::Moe(moe) => OpWeights::Moe(self.moe(moe, earlier_moes)),
            Op::NGrams(ngrams) => OpWeights::NGrams(self.ngrams(ngrams)),
            Op::Steer(direction) => OpWeights::Steer(Ptr::new(self.start + self.image.add_given(direction))),
        };
        BlockWeights { norm: self.optional(&block.norm), hyper: self.hyper(&block.hyper), op, scale: block.scale }
    }

    pub fn model(&mut self, model: &Model) -> DenseWeights {
        let embedding = self.matrix(&model.embedding);
        let blocks = model.blocks.iter().enumerate();
        DenseWeights {
            embedding,
            blocks: blocks.map(|(number, block)| self.block(block, model.moe_index(number))).collect(),
            output_norm: self.floats(&model.output_norm),
            output_hyper: self.hyper(&model.output_hyper),
            head: if model.head == model.embedding { embedding } else { self.matrix(&model.head) },
            mtp: model.mtp.as_ref().map(|mtp| MtpWeights {
                embedding_norm: self.floats(&mtp.embedding_norm),
                join: self.matrix(&mtp.join),
                output_norm: self.floats(&mtp.output_norm),
                output_hyper: self.hyper(&mtp.output_hyper),
            }),
        }
    }
}
