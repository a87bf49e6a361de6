//! The parts of a model that can be checked.

use redlite_model::{Model, Op};

use crate::{Error, Result};

/// What is compared. All but the last two give both sides the same input, and compare what is added to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    /// One matrix times a vector.
    Matrix,
    /// The choice of experts, and their weights.
    Router,
    /// The branch of the routed experts.
    Routed,
    /// The branch of the shared expert, and its scalar gate.
    Shared,
    /// Both branches, or a dense FFN.
    Ffn,
    /// DeltaNet, attention or a table of n-grams, and the state that it leaves.
    Mixer,
    /// A whole layer.
    Block,
    /// Each part of the vision tower.
    Tower,
    /// From the embedding to the logits, each side with its own residual stream.
    #[default]
    Stack,
    /// The MTP head, from the embedding and a given hidden state to its logits.
    Mtp,
}

impl Stage {
    /// Every stage, the smallest first.
    pub const ALL: [Self; 10] = [
        Self::Matrix,
        Self::Router,
        Self::Routed,
        Self::Shared,
        Self::Ffn,
        Self::Mixer,
        Self::Block,
        Self::Tower,
        Self::Stack,
        Self::Mtp,
    ];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        ["matrix", "router", "routed", "shared", "ffn", "mixer", "block", "tower", "stack", "mtp"][self as usize]
    }

    /// The stages that a model has the parts for.
    pub fn of(model: &Model) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|stage| stage.require(model).is_ok())
    }

    /// Says which part a model lacks for it.
    pub(super) fn require(self, model: &Model) -> Result<()> {
        match self {
            Self::Router | Self::Routed | Self::Shared if model.moes().next().is_none() => {
                Err(Error::NoExperts("--stage ffn checks its feed-forward networks"))
            }
            Self::Shared if model.moes().all(|moe| moe.shared.is_none()) => Err(Error::NoSharedExpert),
            Self::Tower if model.tower.is_none() => Err(Error::NoTower),
            Self::Mtp if model.mtp.is_none() => {
                Err(redlite_model::Error::NoMtp { path: model.file.path().into() }.into())
            }
            _ => Ok(()),
        }
    }

    /// Whether it runs blocks with this operation.
    pub(super) fn covers(self, op: &Op) -> bool {
        match self {
            Self::Matrix | Self::Tower => false,
            Self::Router | Self::Routed | Self::Shared => matches!(op, Op::Moe(_)),
            Self::Ffn => matches!(op, Op::Moe(_) | Op::Ffn(_)),
            Self::Mixer => op.is_mixer(),
            Self::Block | Self::Stack | Self::Mtp => true,
        }
    }

    /// Whether each side keeps its own residual stream, from the embedding on.
    pub(super) fn accumulates(self) -> bool {
        matches!(self, Self::Stack | Self::Mtp)
    }
}
