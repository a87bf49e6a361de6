//! The suite that every backend must pass, on small random models.
//!
//! A backend's tests run each [`Case`] in each of its configurations, and `selftest` runs a few.
//!
//! Logits are held to the oracle's, in the median and in the worst row. Rounding can change a token's experts, so in
//! default arithmetic the worst row is bounded on models that are dense or whose tokens use every expert.

mod batches;
mod families;
mod features;
mod fixtures;
mod isolation;
mod memory;
mod models;
mod pictures;
mod replay;
pub(crate) mod suite;

use redlite_backend::{Inspect, KvType, Options};
use redlite_model::Model;
use redlite_synth::Spec;

use crate::Result;
use suite::Suite;
pub use suite::{Bounds, Finding};

/// Defines [`Case`], and a macro that makes a test of each. `$d` is a dollar sign.
macro_rules! cases {
    ($d:tt $($(#[$doc:meta])* $case:ident: $test:ident = $check:path;)*) => {
        /// What is checked.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Case {
            $($(#[$doc])* $case,)*
        }

        impl Case {
            /// Every case.
            pub const ALL: &[Self] = &[$(Self::$case),*];

            pub(crate) fn run(self, suite: &mut Suite) -> Result<()> {
                match self {
                    $(Self::$case => $check(suite),)*
                }
            }
        }

        /// Defines a test for each [`Case`], which calls a `fn(Case)`. `ignore = "reason"` may follow that.
        #[macro_export]
        macro_rules! conformance_tests {
            ($d run:path $d(, ignore = $d reason:literal)?) => {$(
                #[test]
                $d(#[ignore = $d reason])?
                fn $test() {
                    $d run($crate::conformance::Case::$case);
                }
            )*};
        }
    };
}

cases! { $
    /// Each architecture with experts that has no case of its own.
    Families: conforms_in_families = models::families;
    /// Biases, sinks, windows and clamped experts.
    GptOss: conforms_in_gpt_oss = families::gpt_oss;
    /// Hyper-connections, indexers and a table of n-grams, with an MTP head.
    Qwen4Exp: conforms_in_qwen4exp = families::qwen4exp;
    /// Sinkhorn streams, latents in a window, compressed rows and experts by token id, with an MTP head.
    DeepSeek4: conforms_in_deepseek4 = families::deepseek4;
    /// Sinkhorn streams, KDA, latents that an indexer chooses and dense layers first, with an MTP head.
    Glm5Next: conforms_in_glm5_next = families::glm5_next;
    /// Each dense architecture, with its tensors merged and apart.
    Dense: conforms_in_dense_models = models::dense;
    /// RoPE that is stretched.
    Yarn: conforms_with_yarn = models::yarn;
    /// Heads and widths that differ from block to block.
    BlockShapes: conforms_in_block_shapes = models::block_shapes;
    /// Sizes that are no multiple of a tile.
    OddShapes: conforms_in_odd_shapes = models::odd_shapes;
    /// The widths of published models.
    Wide: conforms_at_real_widths = models::wide;
    /// A matrix of each type, times few and many tokens.
    Products: conforms_in_products = models::products;
    /// Every type in whole models.
    Types: conforms_in_types = models::types;
    /// Scale tensors beside every matrix.
    Scales: conforms_with_scale_tensors = models::scales;
    /// Every stage of `parity`.
    Stages: conforms_in_stages = models::stages;
    /// Control vectors.
    Steering: conforms_in_steering = features::steering;
    /// Steps of the MTP head between those of the trunk.
    Mtp: conforms_with_an_mtp_head = features::mtp;
    /// [`KvType::Q8`].
    Kv8: conforms_with_8_bit_kv = features::kv8;
    /// A prompt of 1,200 tokens, and decoding after it.
    LongPrompt: conforms_in_a_long_prompt = features::long_prompt;
    /// Attention at the end of 262,144 tokens. It takes some seconds.
    FarPosition: conforms_at_a_far_position = features::far_position;
    /// Chunks of any size, and ragged steps of several conversations.
    Batches: conforms_in_batches = batches::ragged;
    /// Spans of embeddings beside spans of ids.
    Embeddings: conforms_with_embeddings = batches::embeddings;
    /// The vision tower, in one go and put aside after each stage.
    Tower: conforms_in_the_tower = pictures::tower;
    /// The embeddings and the places of pictures in a conversation.
    Pictures: conforms_with_pictures = pictures::places;
    /// A step that is set aside after each layer, while others run, gives the bits of an unbroken one.
    SetAside: conforms_when_set_aside = isolation::set_aside;
    /// One conversation's NaN reaches no other, in its step or later, and a weight's is not lost.
    Isolation: conforms_beside_a_nan = isolation::nan;
    /// States that are copied out inside a span.
    Snapshots: conforms_in_snapshots = memory::snapshots;
    /// States and pages that are read, written and copied.
    Transfers: conforms_in_transfers = memory::transfers;
    /// A limit on memory, for a backend that keeps experts in host memory.
    Pressure: conforms_under_pressure = memory::pressure;
    /// A trace of routing gives the misses of the cache's policy. It needs a cache of under 6 MiB.
    Replay: conforms_in_a_replay = replay::replay;
}

impl Case {
    /// Whether a GPU's backend has the kernels for it. If not, it must [refuse](Subject::assert_refused) the models.
    pub fn runs_on_gpus(self) -> bool {
        !matches!(self, Self::DeepSeek4 | Self::Glm5Next)
    }
}

/// Loads the backend under test.
pub type Load<'a> = &'a dyn Fn(&Model, &Options) -> redlite_backend::Result<Box<dyn Inspect>>;

/// A backend in one configuration.
#[derive(Clone)]
pub struct Subject<'a> {
    /// Loads it.
    pub load: Load<'a>,
    /// What it is loaded with, but for `exact`, `kv8` and `context`.
    pub options: Options,
    /// The arithmetics to try: [`KvType::F32`] stands for the exact one. A case that needs another checks nothing.
    pub kv_types: &'a [KvType],
    /// On the errors of its default arithmetic.
    pub bounds: Bounds,
}

impl<'a> Subject<'a> {
    /// One that is tried in every arithmetic.
    pub fn new(load: Load<'a>, options: Options, bounds: Bounds) -> Self {
        Self { load, options, kv_types: &suite::EVERY_KV, bounds }
    }

    /// Runs a case.
    pub fn check(&self, case: Case) -> Result<Finding> {
        self.run(|suite| case.run(suite))
    }

    /// Panics unless it passes a case.
    #[track_caller]
    pub fn assert(&self, case: Case) {
        require(self.check(case));
    }

    /// Panics unless it says that it has no kernels for a case.
    #[track_caller]
    pub fn assert_refused(&self, case: Case) {
        match self.check(case).map_err(|error| error.to_string()) {
            Err(reason) if reason.contains("has no kernels") => println!("passed over: {reason}"),
            outcome => panic!("it was not refused: {outcome:?}"),
        }
    }

    /// Panics unless its logits for a model are the oracle's, in decoding and in steps of up to `tokens`.
    #[track_caller]
    pub fn assert_model(&self, spec: &Spec, tokens: usize) {
        require(self.run(|suite| models::whole(suite, spec, tokens)));
    }

    fn run(&self, check: impl FnOnce(&mut Suite) -> Result<()>) -> Result<Finding> {
        let load = |model: &Model, kv| {
            let (exact, kv8, context) = (kv == KvType::F32, kv == KvType::Q8, Some(model.shape.context));
            Ok((self.load)(model, &Options { exact, kv8, context, ..self.options.clone() })?)
        };
        Suite::run(&load, self.kv_types, self.bounds, check)
    }
}

#[track_caller]
fn require(outcome: Result<Finding>) {
    match outcome.unwrap_or_else(|error| Err(error.to_string())) {
        Ok(found) => println!("{found}"),
        Err(fault) => panic!("{fault}"),
    }
}
