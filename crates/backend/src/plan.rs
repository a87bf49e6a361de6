//! What a backend is asked for, and what it makes of that.

use std::fmt;

use crate::KvType;

/// The longest step of any backend. Each step reads the experts once, so a longer one would save reads, but at this
/// length they hide behind the arithmetic.
pub const MOST_STEP_TOKENS: usize = 4096;
/// The shortest context worth starting with, when none is asked for.
pub const LEAST_CONTEXT: usize = 1024;
/// The longest context that may displace experts from a device, when none is asked for.
pub const USUAL_CONTEXT: usize = 32768;
/// States to find room for beside those of running streams, so that a conversation can resume.
pub const SPARE_STATES: usize = 2;

/// Told the bytes of weights loaded so far, and their total.
pub type Progress<'a> = &'a (dyn Fn(u64, u64) + Sync);

/// What a backend is asked for. Each backend has `plan(model, options)` and `load(model, options, progress)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    /// Compute threads on the host.
    pub threads: usize,
    /// Ceiling on the host memory of the whole process.
    pub memory: u64,
    /// The part of `memory` that the caller keeps for itself: code, tokenizer, requests.
    pub reserved: u64,
    /// Ceiling on device memory; by default what is free, less a margin.
    pub vram: Option<u64>,
    /// Size of the expert cache on the device that computes; by default what is left.
    pub cache: Option<u64>,
    /// Tokens that one conversation must be able to hold; by default as many as fit.
    pub context: Option<usize>,
    /// Conversations that should be able to run at once.
    pub streams: usize,
    /// F32 activations and KV cache.
    pub exact: bool,
    /// Keys and values in 8 bits, unless `exact`. Backends go by [`Options::kv_type`].
    pub kv8: bool,
}

impl Options {
    /// One conversation, with defaults for everything but threads and host memory.
    pub fn new(threads: usize, memory: u64) -> Self {
        Self {
            threads,
            memory,
            reserved: 0,
            vram: None,
            cache: None,
            context: None,
            streams: 1,
            exact: false,
            kv8: false,
        }
    }

    /// How pages hold keys and values.
    pub fn kv_type(&self) -> KvType {
        KvType::new(self.exact, self.kv8)
    }
}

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

/// The host memory that a backend holds now, in bytes. A device's buffers count if they come out of the same memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Held {
    /// Weights that always stay.
    pub dense: u64,
    /// The expert cache, as far as it has grown.
    pub experts: u64,
    /// Working space of a step.
    pub scratch: u64,
    /// States and pages.
    pub states: u64,
}

impl Held {
    /// All of it.
    pub fn total(&self) -> u64 {
        self.dense + self.experts + self.scratch + self.states
    }
}

/// Tells an expert cache in host memory by how many bytes it may grow, or if negative how many to give back at once.
/// It may be called from another thread at any time, even during a step.
pub type Valve = Box<dyn Fn(i64) + Send>;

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
}

/// Counters of an expert cache. A step counts each distinct expert of a layer once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertStats {
    /// Experts that were there when wanted.
    pub hits: u64,
    /// Experts that had to be fetched.
    pub misses: u64,
    /// Experts dropped to make room.
    pub evictions: u64,
    /// Bytes read from the file.
    pub bytes_read: u64,
    /// Bytes moved from the host to a device.
    pub bytes_uploaded: u64,
    /// Times that a device came to rest until the host had seen its results; 0 if a backend does not count them.
    pub host_waits: u64,
}

/// Shows a size in binary units.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_unit = |shift: u32| self.0 as f64 / (1u64 << shift) as f64;
        f.pad(&match self.0.checked_ilog2() {
            Some(30..) => format!("{:.2} GiB", in_unit(30)),
            Some(20..) => format!("{:.0} MiB", in_unit(20)),
            Some(10..) => format!("{:.0} KiB", in_unit(10)),
            _ => format!("{} B", self.0),
        })
    }
}
