//! How a backend uses memory, and the limits that follow from it.

use redlite_model::Shape;

/// The longest step of any backend. Each step reads the experts once, so a longer one would save reads, but at this
/// length they hide behind the arithmetic.
pub const MOST_STEP_TOKENS: usize = 4096;
/// The shortest context worth starting with, when none is asked for.
pub const LEAST_CONTEXT: usize = 1024;

/// How a backend uses memory, and how much work a step may hold.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// `cpu`, `cuda` or `wgpu`.
    pub backend: &'static str,
    /// The device and kernels in a few words.
    pub device: String,
    /// Host memory, without [`Options::reserved`].
    pub host: MemoryPlan,
    /// Device memory, if there is a device.
    pub vram: Option<MemoryPlan>,
    /// The model's.
    pub shape: Shape,
    /// The limits that the caller must keep to.
    pub capacity: Capacity,
}

/// Where one kind of memory goes, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MemoryPlan {
    /// The ceiling.
    pub budget: u64,
    /// Weights that always stay.
    pub dense: u64,
    /// Working space of a step.
    pub scratch: u64,
    /// The expert cache at its largest. A backend may shrink it as conversations grow.
    pub experts: u64,
    /// How many experts that holds.
    pub expert_slots: usize,
}

/// The limits that a backend's caller must keep to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Capacity {
    /// Tokens in a step, over all its spans.
    pub step_tokens: usize,
    /// Rows of logits in a step, and so also spans in a step.
    pub output_rows: usize,
    /// Tokens in one conversation.
    pub context: usize,
    /// Ceiling on the bytes of all live states and pages together. It holds one conversation of `context` tokens.
    pub state_budget: u64,
    /// The part of `state_budget` that can be filled without slowing the backend much: the room for what is
    /// kept only in case it is needed again.
    pub spare_state_budget: u64,
    /// Bytes of one state; 0 without recurrent layers.
    pub state_bytes: usize,
    /// Bytes of one page.
    pub page_bytes: usize,
    /// Tokens in one picture; 0 without a vision tower, or without room for one.
    pub picture_tokens: usize,
}
