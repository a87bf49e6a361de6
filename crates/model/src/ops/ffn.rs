//! Feed-forward networks: a dense one, or a mixture of experts.

use std::hash::{Hash, Hasher};
use std::ops::Range;

use redlite_gguf::{Error, Extent, Fault, Gguf, Locate};

use crate::weights::{Floats, Matrix, RoutedExperts};

/// What joins the results of a feed-forward network's gate and up matrices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `SiLU(gate) × up`.
    SwiGlu,
    /// `g × sigmoid(SLOPE × g) × (u + 1)`, where `g` is the gate, at most `LIMIT`, and `u` is up, within ±`LIMIT`.
    ClampedSwiGlu,
    /// `SiLU(g) × u`, where `g` is the gate, at most this limit, and `u` is up, within ± the limit.
    LimitedSwiGlu(f32),
}

/// A limit is always a number.
impl Eq for Activation {}

impl Hash for Activation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
    }
}

impl Activation {
    /// Of [`Activation::ClampedSwiGlu`].
    pub const LIMIT: f32 = 7.0;
    /// Likewise. It makes `g × sigmoid(SLOPE × g)` nearly GELU.
    pub const SLOPE: f32 = 1.702;
}

/// `down · activation(gate · y, up · y)`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Ffn {
    pub gate: Matrix,
    pub up: Matrix,
    pub down: Matrix,
    pub activation: Activation,
}

impl Ffn {
    /// Gate, up and down.
    pub fn matrices(&self) -> [&Matrix; 3] {
        [&self.gate, &self.up, &self.down]
    }

    /// Its inner width.
    pub fn width(&self) -> usize {
        self.down.cols
    }
}

/// A mixture of experts.
#[derive(Clone, Debug)]
pub struct Moe {
    /// What chooses among the routed experts.
    pub router: Router,
    /// Each is an [`Ffn`].
    pub routed: RoutedExperts,
    /// Added to the results of their gate, up and down matrices, each as `[expert][row]`.
    pub biases: Option<[Floats; 3]>,
    /// That of the routed experts.
    pub activation: Activation,
    /// The expert that every token uses.
    pub shared: Option<SharedExpert>,
}

impl Moe {
    /// How many routed experts it has.
    pub fn experts(&self) -> usize {
        self.router.matrix.rows
    }

    /// The inner width of a routed expert.
    pub fn expert_width(&self) -> usize {
        self.routed.down.cols
    }

    /// That of the shared expert, or 0 without one.
    pub fn shared_width(&self) -> usize {
        self.shared.as_ref().map_or(0, |shared| shared.ffn.width())
    }
}

/// Chooses experts and weighs them. Of equal scores, the lower expert wins.
#[derive(Clone, Debug)]
pub struct Router {
    /// One score for each expert.
    pub matrix: Matrix,
    /// Added to the scores, for the choice and for the weights.
    pub bias: Option<Floats>,
    /// How many a token uses.
    pub top_k: usize,
    /// What their results are multiplied by.
    pub weighting: Weighting,
    /// What a token's weights add up to. With [`Weighting::Softmax`] it is 1.
    pub total_weight: f32,
    /// Which they are.
    pub choice: Choice,
}

/// How a router chooses.
#[derive(Clone, Debug)]
pub enum Choice {
    /// Those with the highest scores.
    Best,
    /// Those whose odds are highest with this added. It has no part in their weights.
    Biased(Floats),
    /// By the token's id, so that they are known before the step begins.
    ById(ExpertTable),
}

/// The experts of each token id, as I32. One that is listed twice has both weights.
#[derive(Clone, Debug)]
pub struct ExpertTable {
    /// The tensor.
    pub name: String,
    /// Its data, `[id][top_k]`.
    pub extent: Extent,
}

impl ExpertTable {
    /// The id that stands for a token which is given as an embedding.
    pub const STAND_IN: u32 = 0;

    /// Reads the rows of some ids, for its router, and refuses an expert that there is not.
    pub fn read(&self, file: &Gguf, router: &Router, ids: Range<usize>) -> Result<Vec<u32>, Error> {
        let (row_bytes, experts) = (router.top_k * size_of::<i32>(), router.matrix.rows);
        let mut bytes = vec![0; ids.len() * row_bytes];
        file.read(self.extent.slice(ids.start * row_bytes, bytes.len()), &mut bytes)?;
        let checked = |&bytes| {
            let expert = i32::from_le_bytes(bytes);
            let fault = || Fault::Malformed(format!("tensor {} lists expert {expert}, of {experts}", self.name));
            u32::try_from(expert).ok().filter(|&n| (n as usize) < experts).ok_or_else(|| fault().at(file.path()))
        };
        bytes.as_chunks().0.iter().map(checked).collect()
    }
}

impl Router {
    /// Its table, if it chooses by id.
    pub fn table(&self) -> Option<&ExpertTable> {
        if let Choice::ById(table) = &self.choice { Some(table) } else { None }
    }

    /// The most routed experts that a token may use in a block: several times what published models do.
    pub const MAX_TOP_K: usize = 64;
}

/// How scores become odds, in proportion to which the chosen experts are weighed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Weighting {
    /// `exp(score)`, which gives the softmax of their own scores.
    Softmax,
    /// `sigmoid(score)`.
    Sigmoid,
    /// `√softplus(score)`.
    SqrtSoftplus,
}

/// `sigmoid(scalar_gate · y) × ffn(y)`, or `ffn(y)` without a gate.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct SharedExpert {
    pub scalar_gate: Option<Floats>,
    pub ffn: Ffn,
}
