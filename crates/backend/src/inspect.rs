//! What checks need of a backend, and the engine never does.

use redlite_model::Matrix;

use crate::{Backend, Result};

/// Looks inside a backend, so that its production kernels can be checked. Each call waits for the work before it.
pub trait Inspect: Backend {
    /// Replaces the residual stream, `[token][stream][hidden]`, of the step that has begun.
    fn write_hidden(&mut self, hidden: &[f32]) -> Result<()>;

    /// In a step that has begun, runs only the router of a block that is a mixture of experts.
    fn route(&mut self, block: usize) -> Result<Routing>;

    /// Runs the rest of the block that has just been [routed](Inspect::route), with that routing's experts. A check
    /// that wants the routed experts alone, or the shared one, has set the other's weights to 0.
    fn mix(&mut self, block: usize, routing: &Routing) -> Result<()>;

    /// Multiplies `[token][cols]` by any matrix of the model's file, with the kernels that a step of that many
    /// tokens would use, and gives `[token][rows]`. Call it between steps.
    fn multiply(&mut self, matrix: &Matrix, input: &[f32]) -> Result<Vec<f32>>;
}

/// A router's choice for every token of a step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Routing {
    /// `[token][top_k]`, the best first.
    pub experts: Vec<u32>,
    /// `[token][top_k]`.
    pub weights: Vec<f32>,
    /// `[token]`: the shared expert's scalar gate after its sigmoid, or 1 if it has none. Empty without that expert.
    pub shared_gates: Vec<f32>,
}
