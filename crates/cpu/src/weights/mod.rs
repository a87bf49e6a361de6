//! The weights that always stay in memory.

mod arena;
mod hyper;
mod latent;
mod loader;

use redlite_backend::{Progress, Result};
use redlite_gguf::BlockType;
use redlite_model::{
    self as model, Activation, AttentionShape, Choice, DeltaNetShape, Floats, HyperConnection, IndexerShape, Matrix,
    Model, RoutedExperts, Weighting,
};

pub(crate) use arena::{Arena, Dense, SLICE_WIDTH};
pub(crate) use hyper::{Gated, Hyper, Sinkhorn};
pub(crate) use latent::{Columns, Compressor, Latent, Norm};
pub(crate) use loader::Loader;

use crate::matmul::Form;
use arena::{MATRIX_ALIGN, slices};
use loader::Source;

use crate::matmul::decode_row;
use crate::simd::with_simd;

/// A [`model::Block`], loaded.
pub(crate) struct Block {
    /// Empty if it reads nothing.
    pub norm: Vec<f32>,
    pub hyper: Option<Hyper>,
    pub op: Op,
    pub scale: f32,
}

pub(crate) enum Op {
    Attention(Box<Attention>),
    Latent(Box<Latent>),
    NGrams(Box<NGrams>),
    DeltaNet(Box<DeltaNet>),
    Ffn(Ffn),
    Moe(Box<Moe>),
    Steer(Vec<f32>),
}

pub(crate) struct Attention {
    pub shape: AttentionShape,
    /// Queries, keys, values and the gate if there is one; then an indexer's queries and key.
    pub inputs: Vec<Dense>,
    pub is_gated: bool,
    pub indexer: Option<Indexer>,
    /// Of the queries, keys, values and output; each empty if there is none.
    pub biases: [Vec<f32>; 4],
    pub query_norm: Option<Vec<f32>>,
    pub key_norm: Option<Vec<f32>>,
    /// Empty if there are none.
    pub sinks: Vec<f32>,
    pub output: Dense,
}

pub(crate) struct Indexer {
    pub shape: IndexerShape,
    pub query_norm: Vec<f32>,
    pub key_norm: Vec<f32>,
}

pub(crate) struct NGrams {
    /// Of the table.
    pub kind: BlockType,
    /// Likewise.
    pub scale: f32,
    /// Key and value.
    pub inputs: [Dense; 2],
    pub key_norm: Vec<f32>,
    pub conv_norm: Vec<f32>,
    /// `[tap][channel]`.
    pub conv: Vec<f32>,
    pub dilation: usize,
}

pub(crate) struct DeltaNet {
    pub shape: DeltaNetShape,
    /// Queries, keys and values; the gate; β; α.
    pub inputs: Vec<Dense>,
    /// `[tap][channel]`.
    pub conv: Vec<f32>,
    pub decay_bias: Vec<f32>,
    pub decay_rate: Vec<f32>,
    pub norm: Vec<f32>,
    pub output: Dense,
    pub kda: Option<Kda>,
}

pub(crate) struct Kda {
    /// From the low ranks of the gate and of α.
    pub raising: [Dense; 2],
    pub lower_bound: f32,
}

pub(crate) struct Ffn {
    /// Gate, up and down for each [slice](SLICE_WIDTH).
    pub slices: Vec<[Dense; 3]>,
    pub activation: Activation,
}

pub(crate) struct Moe {
    /// Its number in the expert cache.
    pub index: usize,
    pub router: Dense,
    /// Empty if there is none.
    pub router_bias: Vec<f32>,
    pub experts: usize,
    pub top_k: usize,
    pub weighting: Weighting,
    pub total_weight: f32,
    /// Added to the odds for the choice; empty if there is none.
    pub choice_bias: Vec<f32>,
    /// `[id][top_k]`; empty unless the choice is by id.
    pub table: Vec<u32>,
    pub routed: RoutedExperts,
    /// For each routed expert.
    pub scales: Vec<[f32; 3]>,
    /// Of their gate, up and down matrices, each as `[expert][row]`.
    pub biases: Option<[Vec<f32>; 3]>,
    /// The shared expert's too, since it runs in a wave with the others.
    pub activation: Activation,
    pub shared: Option<SharedExpert>,
}

pub(crate) struct SharedExpert {
    pub scalar_gate: Option<Vec<f32>>,
    /// Gate, up and down.
    pub matrices: [Dense; 3],
}

pub(crate) struct Mtp {
    pub embedding_norm: Vec<f32>,
    pub join: Dense,
    pub output_norm: Vec<f32>,
    pub output_hyper: Option<Hyper>,
}

/// Everything but the routed experts and the embedding, whose few rows are read when they are needed.
pub(crate) struct Resident {
    pub arena: Arena,
    pub blocks: Vec<Block>,
    pub output_norm: Vec<f32>,
    pub output_hyper: Option<Hyper>,
    pub head: Dense,
    pub mtp: Option<Mtp>,
}

impl Block {
    /// Itself and its mixture of experts, if it is one.
    pub fn with_moe(&self) -> Option<(&Self, &Moe)> {
        if let Op::Moe(moe) = &self.op { Some((self, moe)) } else { None }
    }
}

impl Moe {
    /// The experts of a token, if its id decides them.
    pub fn listed(&self, id: u32) -> Option<&[u32]> {
        self.table.chunks(self.top_k).nth(id as usize)
    }

    pub fn biases_of(&self, expert: u32) -> Option<[&[f32]; 3]> {
        let rows = |all: &[f32]| all.len() / self.experts;
        Some(self.biases.as_ref()?.each_ref().map(|all| &all[expert as usize * rows(all)..][..rows(all)]))
    }
}

impl Resident {
    /// An upper bound on their memory, from the header alone.
    pub fn planned_bytes(model: &Model, pack: bool) -> u64 {
        let hypers = model.blocks.iter().flat_map(|block| &block.hyper).chain(model.output_hypers());
        let matrices = model.blocks.iter().flat_map(|block| block.op.dense_matrices()).chain([&model.head]);
        let matrices =
            matrices.chain(hypers.filter_map(HyperConnection::gated).flat_map(|hyper| [&hyper.down, &hyper.up]));
        let matrices = matrices.chain(model.mtp.iter().map(|mtp| &mtp.join));
        let bytes =
            |matrix: &Matrix| Dense::new(matrix, Form::for_dense(matrix.kind, pack, true)).bytes() + MATRIX_ALIGN;
        matrices.map(bytes).sum::<usize>() as u64 + vector_bytes(model)
    }

    pub fn bytes(&self, model: &Model) -> u64 {
        self.arena.bytes.len() as u64 + vector_bytes(model)
    }

    pub fn load(mut loader: Loader, progress: Progress) -> Result<Self> {
        let model = loader.model;
        let routers = loader.machine.pool.map(model.moes(), |moe| loader.router(&moe.router.matrix));
        let mut routers = routers.into_iter().collect::<Result<Vec<_>>>()?.into_iter().enumerate();
        let blocks = model.blocks.iter().map(|block| loader.block(block, &mut routers)).collect::<Result<_>>()?;
        let (head, output_norm) = (loader.place(&model.head), loader.floats(&model.output_norm)?);
        let mtp = model.mtp.as_ref().map(|mtp| loader.mtp(mtp)).transpose()?;
        let output_hyper = loader.hyper(&model.output_hyper)?;
        Ok(Self { arena: loader.read(progress)?, blocks, output_norm, output_hyper, head, mtp })
    }
}

fn vector_bytes(model: &Model) -> u64 {
    let numbers = |matrix: &Matrix| matrix.rows * matrix.cols;
    let of_op = |op: &model::Op| match op {
        model::Op::DeltaNet(net) => {
            net.conv.iter().chain(net.kda.iter().map(|_| &net.decay_bias)).map(Floats::count).sum()
        }
        model::Op::Attention(a) => a.linears().iter().flat_map(|linear| &linear.bias).map(Floats::count).sum(),
        model::Op::Latent(a) => a.compressors().iter().flatten().map(|found| numbers(&found.position_bias)).sum(),
        model::Op::Moe(moe) => {
            let table = moe.router.table().map_or(0, |_| model.shape.vocab * moe.router.top_k);
            table + moe.biases.iter().flatten().map(Floats::count).sum::<usize>()
        }
        model::Op::NGrams(ngrams) => ngrams.conv.count() + ngrams.conv_norm.count(),
        model::Op::Ffn(_) | model::Op::Steer(_) => 0,
    };
    // Two rows hold a block's norm and its shorter lists.
    let rows = |block: &model::Block| match &block.hyper {
        Some(HyperConnection::Gated(_)) => 2 + model.shape.residual_streams,
        Some(HyperConnection::Sinkhorn(sinkhorn)) => 2 + sinkhorn.mix.rows,
        Some(HyperConnection::Mean) | None => 2,
    };
    let floats = model.blocks.iter().map(|block| rows(block) * model.shape.residual_width() + of_op(&block.op));
    (floats.sum::<usize>() * size_of::<f32>()) as u64
}

impl<'a> Loader<'a> {
    fn floats(&self, floats: &Floats) -> Result<Vec<f32>> {
        Ok(floats.read(&self.model.file)?)
    }

    fn optional(&self, floats: &Option<Floats>) -> Result<Option<Vec<f32>>> {
        floats.as_ref().map(|floats| self.floats(floats)).transpose()
    }

    fn or_empty(&self, floats: &Option<Floats>) -> Result<Vec<f32>> {
        self.optional(floats).map(Option::unwrap_or_default)
    }

    /// A mixture takes the next of the numbered routers.
    fn block(
        &mut self,
        block: &'a model::Block,
        routers: &mut impl Iterator<Item = (usize, Source<'a>)>,
    ) -> Result<Block> {
        let op = match &block.op {
            model::Op::Attention(attention) => Op::Attention(self.attention(attention)?.into()),
            model::Op::Latent(attention) => Op::Latent(self.latent(attention)?.into()),
            model::Op::NGrams(ngrams) => Op::NGrams(self.ngrams(ngrams)?.into()),
            model::Op::DeltaNet(net) => Op::DeltaNet(self.delta_net(net)?.into()),
            model::Op::Ffn(ffn) => Op::Ffn(self.ffn(ffn)),
            model::Op::Moe(moe) => Op::Moe(self.moe(moe, routers.next().expect("each has a router"))?.into()),
            model::Op::Steer(direction) => Op::Steer(direction.clone()),
        };
        Ok(Block { norm: self.or_empty(&block.norm)?, hyper: self.hyper(&block.hyper)?, op, scale: block.scale })
    }

    /// All of a matrix as floats, with its scale.
    fn decoded(&self, matrix: &Matrix) -> Result<Vec<f32>> {
        let (stored, scale) = (matrix.read(&self.model.file)?, matrix.read_scale(&self.model.file)?);
        let mut weights = vec![0.0; matrix.rows * matrix.cols];
        with_simd!(self.machine.isa, S => decode_row::<S>(matrix.kind, &stored, &mut weights));
        weights.iter_mut().for_each(|weight| *weight *= scale);
        Ok(weights)
    }

    /// A convolution's weights as `[tap][channel]`.
    fn by_tap(&self, parts: &[Floats], taps: usize) -> Result<Vec<f32>> {
        let conv = parts.iter().map(|part| self.floats(part)).collect::<Result<Vec<_>>>()?.concat();
        Ok((0..taps).flat_map(|tap| conv[tap..].iter().step_by(taps)).copied().collect())
    }

    fn ngrams(&mut self, ngrams: &'a model::NGrams) -> Result<NGrams> {
        Ok(NGrams {
            kind: ngrams.table.kind,
            scale: ngrams.table.read_scale(&self.model.file)?,
            inputs: [&ngrams.key, &ngrams.value].map(|matrix| self.place(matrix)),
            key_norm: self.floats(&ngrams.key_norm)?,
            conv_norm: self.floats(&ngrams.conv_norm)?,
            conv: self.by_tap(std::slice::from_ref(&ngrams.conv), ngrams.taps)?,
            dilation: ngrams.dilation(),
        })
    }

    fn indexer(&self, model::Indexer { shape, query_norm, key_norm, .. }: &model::Indexer) -> Result<Indexer> {
        Ok(Indexer { shape: *shape, query_norm: self.floats(query_norm)?, key_norm: self.floats(key_norm)? })
    }

    fn attention(&mut self, attention: &'a model::Attention) -> Result<Attention> {
        let [query, key, value, output] = attention.linears();
        let inputs = [&query.matrix, &key.matrix, &value.matrix].into_iter().chain(&attention.gate);
        let inputs = inputs.chain(attention.indexer.iter().flat_map(|indexer| [&indexer.query, &indexer.key]));
        let [query_bias, key_bias, value_bias] = [query, key, value].map(|linear| self.or_empty(&linear.bias));
        Ok(Attention {
            shape: attention.shape,
            inputs: inputs.map(|matrix| self.place(matrix)).collect(),
            is_gated: attention.gate.is_some(),
            indexer: attention.indexer.as_ref().map(|indexer| self.indexer(indexer)).transpose()?,
            biases: [query_bias?, key_bias?, value_bias?, self.or_empty(&output.bias)?],
            query_norm: self.optional(&attention.query_norm)?,
            key_norm: self.optional(&attention.key_norm)?,
            sinks: self.or_empty(&attention.sinks)?,
            output: self.place(&output.matrix),
        })
    }

    fn delta_net(&mut self, net: &'a model::DeltaNet) -> Result<DeltaNet> {
        let mut decay_rate = self.floats(&net.decay_rate)?;
        if net.kda.as_ref().is_some_and(|kda| kda.has_log_rate) {
            decay_rate.iter_mut().for_each(|rate| *rate = -rate.exp());
        }
        Ok(DeltaNet {
            shape: net.shape,
            inputs: net.inputs().map(|matrix| self.place(matrix)).collect(),
            conv: self.by_tap(&net.conv, DeltaNetShape::TAPS)?,
            decay_bias: self.floats(&net.decay_bias)?,
            decay_rate,
            norm: self.floats(&net.norm)?,
            output: self.place(&net.output),
            kda: net.kda.as_ref().map(|kda| Kda {
                raising: [&kda.gate_up, &kda.alpha_up].map(|matrix| self.place(matrix)),
                lower_bound: kda.lower_bound,
            }),
        })
    }

    fn ffn(&mut self, ffn: &'a model::Ffn) -> Ffn {
        let (gate, up) = (self.place(&ffn.gate), self.place(&ffn.up));
        let down = self.place_from(&ffn.down, Source::Sliced(&ffn.down));
        let slices =
            slices(ffn.width(), SLICE_WIDTH).map(|at| [gate.row_slice(&at), up.row_slice(&at), down.column_slice(&at)]);
        Ffn { slices: slices.collect(), activation: ffn.activation }
    }

    fn moe(&mut self, moe: &'a model::Moe, (index, router): (usize, Source<'a>)) -> Result<Moe> {
        let router = self.place_as(&moe.router.matrix, router, Form::Stored);
        let shared = moe.shared.as_ref().map(|shared| {
            assert_eq!(shared.ffn.activation, moe.activation);
            let matrices = shared.ffn.matrices().map(|matrix| self.place(matrix));
            self.optional(&shared.scalar_gate).map(|scalar_gate| SharedExpert { scalar_gate, matrices })
        });
        let biases =
            moe.biases.as_ref().map(|[gate, up, down]| Ok([self.floats(gate)?, self.floats(up)?, self.floats(down)?]));
        let (choice_bias, table) = match &moe.router.choice {
            Choice::Best => Default::default(),
            Choice::Biased(bias) => (self.floats(bias)?, Vec::new()),
            Choice::ById(table) => (Vec::new(), table.read(&self.model.file, &moe.router, 0..self.model.shape.vocab)?),
        };
        Ok(Moe {
            index,
            router,
            router_bias: self.or_empty(&moe.router.bias)?,
            biases: Option::<Result<_>>::transpose(biases)?,
            experts: moe.experts(),
            top_k: moe.router.top_k,
            weighting: moe.router.weighting,
            total_weight: moe.router.total_weight,
            choice_bias,
            table,
            routed: moe.routed.clone(),
            scales: moe.routed.read_scales(&self.model.file)?,
            activation: moe.activation,
            shared: shared.transpose()?,
        })
    }

    fn mtp(&mut self, mtp: &'a model::Mtp) -> Result<Mtp> {
        let (embedding_norm, output_norm) = (self.floats(&mtp.embedding_norm)?, self.floats(&mtp.output_norm)?);
        Ok(Mtp {
            embedding_norm,
            join: self.place(&mtp.join),
            output_norm,
            output_hyper: self.hyper(&mtp.output_hyper)?,
        })
    }
}
