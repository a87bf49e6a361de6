//! Hyper-connections (Zhu and others): how a block reads several residual streams, and writes to them.

use crate::weights::{Floats, Matrix};

/// Makes one input `y` of several streams, with a norm, and spreads `op(y)` over them.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum HyperConnection {
    Gated(GatedStreams),
    Sinkhorn(Sinkhorn),
    /// `y` is the norm of the streams' mean, and each stream gets all of `op(y)`. Equal streams so act as one.
    Mean,
}

impl HyperConnection {
    /// All that it has.
    pub fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        let all = match self {
            Self::Gated(GatedStreams { down, up, inject }) => [Some(down), Some(up), inject.as_ref()],
            Self::Sinkhorn(sinkhorn) => [Some(&sinkhorn.mix), None, None],
            Self::Mean => [None; 3],
        };
        all.into_iter().flatten()
    }

    /// Itself, if it is of that kind.
    pub fn gated(&self) -> Option<&GatedStreams> {
        if let Self::Gated(gated) = self { Some(gated) } else { None }
    }
}

/// With `S` streams, and `n` all of them, each normed alone:
///
/// ```text
/// y = mean over the streams of n × sigmoid(up · SiLU(down · n / S))
/// stream s += 2 sigmoid(inject · n / S)[s] × op(y)
/// ```
#[derive(Clone, Debug)]
pub struct GatedStreams {
    /// From all streams to a rank that is a multiple of 32.
    pub down: Matrix,
    /// From that to all streams.
    pub up: Matrix,
    /// One row for each stream. Absent before a head, which writes nothing back.
    pub inject: Option<Matrix>,
}

/// Manifold-constrained hyper-connections (Xie and others). With `n` the RMS norm, without weights, of all streams
/// joined, `mix · n` has three parts, each of which is multiplied by its `scale` and gets its `base`:
///
/// ```text
/// y = rms(Σ (sigmoid(pre[i]) + ε) × stream i, norm)
/// stream j = 2 sigmoid(post[j]) × op(y) + Σ C[i][j] × stream i
/// ```
///
/// `C` starts as the softmax of each row of the third part, plus `ε`. Its columns, its rows, its columns and so on are
/// then divided by their sums plus `ε`. Before a head there is only `pre`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Sinkhorn {
    pub mix: Matrix,
    /// One for each row of `mix`.
    pub base: Floats,
    /// One for each part.
    pub scale: Floats,
    /// How often the columns are divided.
    pub iterations: usize,
    pub epsilon: f32,
}

impl Sinkhorn {
    /// How many streams it mixes.
    pub const STREAMS: usize = 4;
    /// The rows of `mix` in a block.
    pub const MIXES: usize = (2 + Self::STREAMS) * Self::STREAMS;
}
