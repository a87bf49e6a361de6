//! The interface between the forward pass and the kernels.
//!
//! A [`Backend`] holds a model's weights, the memory of its conversations, and the residual stream of one
//! step. The engine drives it through a few fused operations:
//!
//! ```text
//! begin → for each layer { delta_net | attention → route → experts → steer } → head → finish → logits | sample
//! ```
//!
//! A model's multi-token-prediction head runs in steps of its own, on the same pages. Its layer is the last of
//! `Model::layers`. A step that only has to leave keys and values ends after `attention`.
//!
//! ```text
//! begin → join → attention → route → experts → head → finish → sample, read_hidden
//! ```

mod device;
mod error;
mod plan;
mod q8;
pub mod sampling;
mod state;
mod step;

use redlite_model::Matrix;

pub use device::{Device, Kernels, PACED_TOKENS};
pub use error::{Error, Result};
pub use plan::{Bytes, Capacity, ExpertStats, Held, MemoryPlan, Options, Plan, Progress, Valve};
pub use plan::{LEAST_CONTEXT, MOST_STEP_TOKENS, SPARE_STATES, USUAL_CONTEXT};
pub use q8::Q8Block;
pub use sampling::{Draw, Drawn};
pub use state::{KvType, Memory, PAGE_TOKENS, PageId, StateId};
pub use step::{Branches, MOST_CHECKED_TOKENS, Routing, Snapshot, Span};

/// Kernels for one device.
///
/// The calls from [`begin`](Backend::begin) to [`head`](Backend::head) may only enqueue work, so a device can
/// record a step and replay it; a failure may surface as late as [`finish`](Backend::finish). After a failure
/// the step's states and pages hold garbage, and the backend is ready for the next `begin`.
///
/// The layer operations may be called for any layers, in any order, and `head` may be left out.
pub trait Backend: Memory + Inspect + Send {
    /// How it uses memory, and how much work a step may hold.
    fn plan(&self) -> &Plan;

    /// Starts a step over the spans' tokens, in order, and sets the residual stream to their embeddings.
    fn begin(&mut self, spans: &[Span]) -> Result<()>;

    /// Adds a recurrent layer's mixer to the residual stream, advancing each span's state and writing its snapshots.
    fn delta_net(&mut self, layer: usize) -> Result<()>;

    /// Adds an attention layer's mixer to the residual stream, storing keys and values in each span's pages.
    fn attention(&mut self, layer: usize) -> Result<()>;

    /// Says that the step's next mixer is its last, and that its residual stream will not be read. Apart from state,
    /// keys and values, the backend may then leave out every token that gets no logits and is not the last of its span.
    fn keep_outputs(&mut self) {}

    /// Norms the residual stream and chooses each token's experts. Of equal scores, the lower expert wins.
    fn route(&mut self, layer: usize) -> Result<()>;

    /// Adds the experts that `route` has just chosen, and the shared one, to the residual stream.
    fn experts(&mut self, layer: usize, branches: Branches) -> Result<()>;

    /// Adds `direction`, which is that layer's [`steering`](redlite_model::Layer::steering), to every token of the
    /// residual stream. It is called only for layers that have one.
    fn steer(&mut self, layer: usize, direction: &[f32]) -> Result<()>;

    /// Makes the step that has just begun one of the model's [`Mtp`](redlite_model::Mtp) head: each token's embedding
    /// `e` becomes `join · [rms(e, embedding_norm), previous]`, and this step's `head` norms with the MTP head's
    /// `output_norm`. `previous` is `[token][hidden]`, and the caller has already applied `hidden_norm` to it.
    ///
    /// Such a step runs no recurrent layer: it has no snapshots, and leaves its spans' states as they are.
    fn join(&mut self, previous: &[f32]) -> Result<()>;

    /// Computes the logits that the spans asked for. Output rows are numbered from 0, in span order.
    fn head(&mut self) -> Result<()>;

    /// Waits until the step is done.
    fn finish(&mut self) -> Result<()>;

    /// One output row of the last finished step.
    fn logits(&mut self, row: usize) -> Result<&[f32]>;

    /// Draws tokens from output rows of the last finished step, which stay as they are.
    fn sample(&mut self, draws: &[Draw]) -> Result<Vec<Drawn>> {
        draws.iter().map(|draw| sampling::draw(self.logits(draw.row)?, draw)).collect()
    }

    /// Reads a few more experts into free cache space, for callers with idle time. False when nothing is left to do.
    fn warm(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// The host memory that it holds now. It is asked after every step.
    fn held(&self) -> Held {
        Held::default()
    }

    /// Keeps what it [holds](Backend::held) within `bytes` from now on, as far as the expert cache can give way, and
    /// returns the rest to the system. A higher limit lets the cache grow again, up to the plan. Call it between
    /// steps; the last step's results may be lost.
    fn limit_memory(&mut self, _bytes: u64) -> Result<()> {
        Ok(())
    }

    /// A way to shrink the expert cache that need not wait for a layer to end.
    fn valve(&self) -> Option<Valve> {
        None
    }

    /// Drops every expert that was read after loading, since the file has changed meanwhile. Call it between steps.
    fn forget_experts(&mut self) -> Result<()> {
        Ok(())
    }

    /// Counters of the expert cache since the backend was made.
    fn expert_stats(&self) -> ExpertStats;

    /// Whether each expert is in the cache of the device that computes, as `[layer][expert]`.
    fn cached_experts(&mut self) -> Result<Vec<bool>>;

    /// The experts that the last token of the last step used, as `[layer][top_k]`.
    fn last_experts(&mut self) -> Result<Vec<u32>>;

    /// The most device memory that it has held at once; 0 for a backend with no device.
    fn peak_device_bytes(&self) -> u64 {
        0
    }
}

/// Looks inside a step, so that the production kernels can be checked. Each call waits for enqueued work.
pub trait Inspect {
    /// Replaces the residual stream, `[token][hidden]`, of the step that has begun.
    fn write_hidden(&mut self, hidden: &[f32]) -> Result<()>;

    /// The residual stream, `[token][hidden]`. It outlasts `head`, `finish` and `sample`: with an MTP head, it is read
    /// after every step.
    fn read_hidden(&mut self) -> Result<Vec<f32>>;

    /// What the last [`Backend::route`] chose. Call it before or after that layer's `experts`.
    fn read_routing(&mut self) -> Result<Routing>;

    /// Multiplies `[token][cols]` by any matrix of the model's file, with the kernels that a step of that many
    /// tokens would use, and gives `[token][rows]`. Call it between steps.
    fn multiply(&mut self, matrix: &Matrix, input: &[f32]) -> Result<Vec<f32>>;
}
