//! The constants that all of a model's kernels have, and those that depend on a block's shape.

use redlite_model::{Block, HeadOrder, Model, NGrams, Op, OutputGate, Weighting};

use super::attention;
use crate::kernel::Variant;
use crate::scratch::{HALT, MOST_SPLITS, Mail, OFFLOADED, SHORT_STEP, Scratch, TICKS, WAITS};
use crate::wgsl::Constants;

pub fn of_model(model: &Model, scratch: &Scratch, variant: Variant) -> Constants {
    let mut constants = Constants::default();
    constants.integers(&[
        ("HIDDEN", model.shape.hidden),
        ("STREAMS", model.shape.residual_streams),
        ("RANK", scratch.rank),
        ("INPUT", scratch.input),
        ("BRANCH", scratch.branch),
        ("STREAM_FACTORS", scratch.stream_factors),
        ("STREAM_GATES", scratch.stream_gates),
        ("PICKED", scratch.picked),
        ("LOWERED", scratch.lowered),
        ("LOWERED_STRIDE", scratch.lowered_stride),
        ("RAISED", scratch.raised),
        ("EXPERTS", model.experts_per_moe()),
        ("MOST_TOP_K", scratch.top_k),
        ("VOCAB", model.shape.vocab),
        ("SHORT_STEP", SHORT_STEP),
        ("MOST_SPLITS", MOST_SPLITS),
        ("COLUMNS", scratch.columns),
        ("FACTORS", scratch.factors),
        ("LOGITS", scratch.work),
        ("PAIRED", scratch.paired),
        ("PREVIOUS", scratch.previous),
        ("ARRIVALS", scratch.arrivals),
        ("SPARES", scratch.spares),
        ("LANDED", scratch.landed),
        ("RESIDUAL", scratch.residual),
        ("SCORES", scratch.scores),
        ("ROUTE_WEIGHTS", scratch.route_weights),
        ("SHARED_GATES", scratch.shared_gates),
        ("PROJECTED", scratch.projected),
        ("CONVOLVED", scratch.between),
        ("PARTIALS", scratch.between),
        ("MIXED", scratch.mixed),
        ("HEAD_SQUARES", scratch.head_squares),
        ("ROUTED_OUTER", scratch.routed_outer),
        ("SHARED_OUTER", scratch.shared_outer),
        ("EARLY_SCORES", scratch.early_scores),
        ("MOVES", scratch.moves),
        ("LINE", Mail::LINE),
        ("BELLS", Mail::BELLS),
        ("SERIAL", scratch.mail.serial),
        ("BLOCKS", scratch.mail.blocks),
        ("BLOCK_WORDS", scratch.mail.block_words),
        ("PLACES", scratch.mail.places),
        ("HANDOVER", scratch.mail.handover),
        ("RESULT", scratch.mail.result),
        ("COLLECTED", scratch.collected),
        ("OFFLOADED", OFFLOADED),
        ("HALT", HALT),
        ("WAITS", WAITS),
        ("TICKS", TICKS),
        ("HISTORY", scratch.history),
        ("CHOSEN", scratch.chosen),
        ("SORTED", scratch.sorted),
        ("TILE_COUNT", scratch.tile_count),
        ("TILES", scratch.tiles),
        ("OUTPUTS", scratch.outputs),
        ("TOKENS", scratch.tokens),
        ("SLOTS", scratch.slots),
    ]);
    constants.words(&[("SHARED_WITH_HOST", if variant.polls { "@coherent @volatile" } else { "" })]);
    constants.floats(&[("EPSILON", model.shape.epsilon)]);
    constants.flags(&[
        ("LANDING", variant.landing),
        ("STREAMING", variant.streaming),
        ("IS_DENSE", model.routed_experts() == 0),
    ]);
    constants
}

/// Adds a block's own to the model's. Products bring their sizes themselves.
pub fn of_block(
    block: &Block,
    scratch: &Scratch,
    variant: Variant,
    chooses: bool,
    mut constants: Constants,
) -> Constants {
    match &block.op {
        Op::Attention(own) => attention::add(own, scratch, variant, chooses, &mut constants),
        Op::DeltaNet(net) => {
            constants.integers(&[
                ("KEY_HEADS", net.shape.key_heads),
                ("VALUE_HEADS", net.shape.value_heads),
                ("DIM", net.shape.dim),
                ("STRIDE", Scratch::delta_net_stride(&net.shape)),
                ("READ_COUNTS", scratch.read_counts),
            ]);
            constants.flags(&[("HEADS_TILED", net.shape.order == HeadOrder::Tiled)]);
            let gate = match net.shape.output_gate {
                OutputGate::Silu => "silu4",
                OutputGate::Sigmoid => "sigmoid4",
            };
            constants.words(&[("OUTPUT_GATE", gate)]);
        }
        Op::Moe(moe) => {
            // Its function in `routing.wgsl`.
            let weighting = match moe.router.weighting {
                Weighting::Softmax => "softmax",
                Weighting::Sigmoid | Weighting::SqrtSoftplus => unreachable!("{}", redlite_backend::NO_GPU_KERNELS),
            };
            constants.words(&[("WEIGHTING", weighting)]);
            constants.integers(&[("TOP_K", moe.router.top_k)]);
            constants.floats(&[("BLOCK_SCALE", block.scale)]);
            constants.flags(&[("HAS_SHARED", moe.shared.is_some())]);
        }
        Op::NGrams(ngrams) => {
            constants.integers(&[("TAPS", ngrams.taps), ("DILATION", ngrams.dilation()), ("KEPT", ngrams.history())]);
            constants.floats(&[("LEAST_MATCH", NGrams::LEAST_MATCH)]);
        }
        Op::Latent(_) => unreachable!("{}", redlite_backend::NO_GPU_KERNELS),
        Op::Ffn(_) | Op::Steer(_) => {}
    }
    constants
}
