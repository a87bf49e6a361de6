//! What tells one compute pipeline from another.

use std::fmt;

use redlite_backend::KvType;
use redlite_gguf::BlockType;
use redlite_model::{Activation, Attention, AttentionShape};

use crate::hardware::{Class, Hardware, Matrices};

/// All that the vision tower's kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Workbench {
    pub width: usize,
    pub heads: usize,
    pub epsilon_bits: u32,
    pub score_scale_bits: u32,
    /// Where in the floats a chunk's rows are before a product, and after it.
    pub inputs: usize,
    pub products: usize,
}

/// One of a model's distinct shapes of blocks. Its sizes are constants of the kernels that are compiled for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ShapeId(pub usize);

/// A compute pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// An entry point of `routing.wgsl`.
    Routing(&'static str, ShapeId),
    /// An entry point of `delta_net.wgsl`.
    DeltaNet(&'static str, ShapeId, Recurrence),
    /// An entry point of `attention.wgsl`.
    Attention(&'static str, ShapeId),
    /// An entry point of `indexer.wgsl`.
    Indexer(&'static str, ShapeId),
    /// An entry point of `ngrams.wgsl`.
    NGrams(&'static str, ShapeId),
    /// An entry point of `hyper.wgsl`.
    Hyper(&'static str),
    /// An entry point of `stream.wgsl`.
    Stream(&'static str),
    /// An entry point of `tower.wgsl`.
    Tower(&'static str, Workbench),
    /// With so many rows in a workgroup.
    Flash(ShapeId, usize),
    Slide(ShapeId),
    Claim(ShapeId),
    Fetch,
    Collect(ShapeId),
    Product(Form, Product),
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Routing(entry, _) | Self::DeltaNet(entry, ..) | Self::Attention(entry, _) | Self::Stream(entry) => {
                f.write_str(entry)
            }
            Self::Indexer(entry, _) | Self::NGrams(entry, _) | Self::Hyper(entry) => f.write_str(entry),
            Self::Flash(..) => f.write_str("flash"),
            Self::Slide(_) => f.write_str("slide"),
            Self::Claim(_) => f.write_str("claim"),
            Self::Collect(_) => f.write_str("collect"),
            Self::Tower(entry, _) => f.write_str(entry),
            Self::Fetch => f.write_str("fetch"),
            Self::Product(form, product) => {
                match form {
                    Form::Gemv { several } => f.write_str(if *several { "Gemv of several" } else { "Gemv" })?,
                    _ => write!(f, "{form:?}")?,
                }
                product.parts.iter().try_for_each(|part| write!(f, ", {} {}×{}", part.kind, part.rows, part.cols))
            }
        }
    }
}

/// What one dispatch of DeltaNet takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Recurrence {
    /// How many are bound.
    pub states: usize,
    /// Whether it has so few tokens that one kernel does all.
    pub is_brief: bool,
}

/// The kernels that work on a [`Product`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// Whose workgroups take `several` tokens, or one.
    Gemv {
        several: bool,
    },
    /// Only the prologue, for a GEMV.
    Activate,
    /// Only the prologue, for a GEMM.
    Pack(Numbers),
    /// Grouped by expert, if the matrices are routed.
    Gemm(Numbers, Tiles),
    /// Only the decoding, for a GEMM.
    Unpack,
    Embed,
}

/// What a GEMM multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Numbers {
    Floats,
    /// With packed integer dot products.
    Bytes,
    /// With cooperative matrices.
    Halves,
}

/// How many tokens share one decoding of a weight. Only cooperative matrices have the choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tiles {
    Narrow,
    /// As many as a workgroup has rows.
    Wide,
    /// All, since the weights are decoded beforehand. The tiles are wide.
    Unpacked,
}

/// The fewest tokens in a tile of any GEMM.
pub const LEAST_TILE: usize = 32;

/// Matrices that are multiplied in one dispatch.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub parts: Vec<Part>,
    pub prologue: Prologue,
    pub epilogue: Epilogue,
}

impl Product {
    /// Groups of 32 in the longest row.
    pub fn groups(&self) -> usize {
        self.parts.iter().map(|part| part.cols / 32).fold(1, usize::max)
    }
}

/// One matrix of a [`Product`]. Offsets are into the floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    pub kind: BlockType,
    pub rows: usize,
    pub cols: usize,
    /// In a GEMV, a stored row may have so many times `cols`. Each slice then has its own row of input and of output.
    pub slices: usize,
    pub terms: Terms,
    pub routed: Option<Routed>,
    pub input: usize,
    pub output: usize,
    pub output_stride: usize,
}

impl Part {
    /// How many such matrices a token is multiplied by.
    pub fn uses(&self) -> usize {
        self.routed.map_or(self.slices, |routed| routed.top_k)
    }
}

/// Where a matrix's scale and biases are, if it has them: so many bytes before it, or for the routed experts at these
/// addresses among the dense weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Terms {
    pub scale: Option<u32>,
    pub bias: Option<u32>,
}

/// One matrix of each expert that a token chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Routed {
    /// 0 for gate, 1 for up and 2 for down.
    pub matrix: usize,
    pub top_k: usize,
}

/// What is done to a row of input first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Prologue {
    None,
    /// An RMS norm.
    Norm,
    /// The same, of the tokens that get logits.
    PickAndNorm,
    /// Joins its halves, which are the results of a gate and an up matrix.
    Activate(Activation),
    /// The norm of each residual stream alone, whose factors have been measured.
    Streams,
    /// What lies between the two matrices of a hyper-connection.
    Lowered,
    /// Ends the norm of DeltaNet's heads, which have so many dimensions.
    Heads(usize),
}

/// How a product's results are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Epilogue {
    scale_bits: u32,
    /// Whether they are added to the residual streams.
    pub adds: bool,
    /// Whether they gate the streams that lie at the output, whose mean becomes a block's input.
    pub mixes: bool,
}

impl Epilogue {
    pub const STORE: Self = Self::store(1.0);
    pub const MIX: Self = Self { mixes: true, ..Self::STORE };

    pub const fn store(scale: f32) -> Self {
        Self { scale_bits: scale.to_bits(), adds: false, mixes: false }
    }

    pub fn add(scale: f32) -> Self {
        Self { adds: true, ..Self::store(scale) }
    }

    pub fn scale(self) -> f32 {
        f32::from_bits(self.scale_bits)
    }
}

/// The keys that a thread of `window.wgsl` has, if that kernel suits a block.
pub fn sliding_rounds(Attention { shape, gate, query_norm, key_norm, .. }: &Attention) -> Option<usize> {
    let is_plain = gate.is_none() && query_norm.is_none() && key_norm.is_none() && shape.head_dim.is_power_of_two();
    Some((shape.window? * shape.head_dim).div_ceil(1024)).filter(|&rounds| is_plain && rounds <= 8)
}

/// What the kernels of one backend are built for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Variant {
    pub kv: KvType,
    pub streaming: bool,
    /// Whether kernels fetch missing experts themselves.
    pub landing: bool,
    /// Whether they can see what the host writes while they run.
    pub polls: bool,
    pub integer_dots: bool,
    pub matrices: Option<Matrices>,
    /// Whether code is written out for speed, which a software GPU would take minutes to compile.
    pub unrolled: bool,
}

impl Variant {
    /// With all experts resident. Exact arithmetic uses no optional feature.
    pub fn new(hardware: &Hardware, kv: KvType) -> Self {
        let (rounds, unrolled) = (kv != KvType::F32, hardware.class != Class::Software);
        let (integer_dots, matrices) = (hardware.integer_dots && rounds, hardware.matrices.filter(|_| rounds));
        Self { kv, streaming: false, landing: false, polls: hardware.polls > 0, integer_dots, matrices, unrolled }
    }

    /// The GEMM that a matrix takes.
    pub fn numbers(&self, part: &Part) -> Numbers {
        if self.matrices.is_some() {
            Numbers::Halves
        } else if self.integer_dots && !part.kind.is_float() {
            Numbers::Bytes
        } else {
            Numbers::Floats
        }
    }

    /// The rows of a workgroup of `flash`, each a query head of a token, if attention of this shape can use it. It
    /// `is_brief` if few tokens share their keys.
    pub fn flash_rows(&self, shape: &AttentionShape, is_brief: bool) -> Option<usize> {
        let matrices = self.matrices.filter(|_| shape.head_dim.is_multiple_of(64))?;
        Some(matrices.side * if is_brief { 2 } else { 4 })
    }

    /// The query heads of one workgroup of attention. A token that `chooses` its keys shares them with no other, and so
    /// may have all the rows.
    pub fn heads_together(&self, shape: &AttentionShape, chooses: bool) -> usize {
        let (group, most) =
            (shape.heads / shape.kv_heads, self.flash_rows(shape, true).filter(|_| chooses).unwrap_or(8));
        (1..=most).rev().find(|&heads| group.is_multiple_of(heads)).unwrap_or(1)
    }

    /// The rows and the tokens of a workgroup in a GEMM.
    pub fn gemm_tile(&self, numbers: Numbers, tiles: Tiles) -> [usize; 2] {
        match self.matrices.filter(|_| numbers == Numbers::Halves) {
            None => [128, LEAST_TILE],
            Some(Matrices { side, .. }) => [8 * side, if tiles == Tiles::Narrow { 64 } else { 8 * side }],
        }
    }
}
