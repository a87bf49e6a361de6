//! The interface between the forward pass and the kernels.
//!
//! A [`Backend`] holds a model's weights, the memory of its conversations, and the residual stream of one [`Step`]:
//!
//! ```text
//! begin → run(blocks)… → head → submit → wait → logits | sample | read_hidden
//! ```

mod bytes;
mod device;
mod error;
mod inspect;
mod layout;
mod options;
mod places;
mod plan;
pub mod planner;
mod q8;
mod reading;
pub mod sampling;
mod state;
mod step;
mod table;
mod tapes;
mod usage;

use std::ops::Range;

pub use bytes::Bytes;
pub use device::{Device, Kernels, NO_GPU_KERNELS, PACED_TOKENS, require_gpu_kernels};
pub use error::{Error, Result};
pub use inspect::{Inspect, Routing};
pub use layout::{BlockState, StateLayout, page_parts, ring_pages};
pub use options::{Options, Progress, Split};
pub use places::{Placed, Places};
pub use plan::{Capacity, LEAST_CONTEXT, MOST_STEP_TOKENS, MemoryPlan, Plan};
pub use q8::Q8Block;
pub use reading::{GoOn, Reading, TowerPass};
pub use redlite_model::{Grid, Picture, Preceding};
pub use sampling::{Draw, Drawn};
pub use state::{KvType, Memory, PAGE_TOKENS, PageId, StateId};
pub use step::{Input, MOST_CHECKED_TOKENS, Snapshot, Span, SpanLayout, Step, StepLayout};
pub use table::TableReader;
pub use tapes::{CompressorTapes, Tape, Tapes};
pub use usage::{ExpertStats, Held, Valve};

/// Kernels for one device.
///
/// The calls up to [`head`](Backend::head) may only record work, so that a device can replay a step; a failure may
/// surface as late as [`wait`](Backend::wait). After a failure the step's states and pages hold garbage, and the backend
/// is ready for the next `begin`.
pub trait Backend: Memory + Send {
    /// How it uses memory, and how much work a step may hold.
    fn plan(&self) -> &Plan;

    /// A step of at most so many tokens gives each the bits that it would get in a step of its own.
    fn alike_tokens(&self) -> usize {
        1
    }

    /// Starts a step, which was checked against this backend's plan, and sets the residual stream to its inputs.
    fn begin(&mut self, step: &Step) -> Result<()>;

    /// Runs some of the model's [blocks](redlite_model::Block), advancing each span's state, writing its snapshots and
    /// storing its keys and values. A step may start and end at any block. One of hundreds of tokens does not get more
    /// than a call or two ahead of the device, so that its caller can change its mind in time.
    fn run(&mut self, blocks: Range<usize>) -> Result<()>;

    /// Computes the logits that the spans asked for. It may be left out.
    fn head(&mut self) -> Result<()>;

    /// Sets the device to work on all that has been recorded, and does not wait for it more than it must.
    fn submit(&mut self) -> Result<()>;

    /// Waits until all that has been submitted is done.
    fn wait(&mut self) -> Result<()>;

    /// All of a step at once, with the logits that it asks for.
    fn forward(&mut self, step: &Step, blocks: Range<usize>) -> Result<()> {
        self.begin(step)?;
        self.run(blocks)?;
        if !step.layout().outputs.is_empty() {
            self.head()?;
        }
        self.submit()?;
        self.wait()
    }

    /// The residual stream, `[token][stream][hidden]`, after the blocks that have been run. It submits them and waits, and the
    /// step may then go on. It outlasts `head` and `sample`.
    fn read_hidden(&mut self) -> Result<Vec<f32>>;

    /// One output row of the step that was last waited for.
    fn logits(&mut self, row: usize) -> Result<&[f32]>;

    /// Draws tokens from output rows of the step that was last waited for, which stay as they are.
    fn sample(&mut self, draws: &[Draw]) -> Result<Vec<Drawn>> {
        draws.iter().map(|draw| sampling::draw(self.logits(draw.row)?, draw)).collect()
    }

    /// Takes a picture through the model's vision tower, between steps, until it is finished or `go_on` says no. The
    /// tower's memory is held only during the call, and the last step's results may be lost.
    fn read_picture(&mut self, _reading: &mut Reading, _go_on: GoOn) -> Result<()> {
        Err(reading::cannot_see(self.plan()))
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

    /// Whether each expert is in the cache of the device that computes, as `[MoE block][expert]`.
    fn cached_experts(&mut self) -> Result<Vec<bool>>;

    /// The experts that the last token of the last step used, as `[MoE block][top_k]`.
    fn last_experts(&mut self) -> Result<Vec<u32>>;

    /// The most device memory that it has held at once; 0 for a backend with no device.
    fn peak_device_bytes(&self) -> u64 {
        0
    }
}
