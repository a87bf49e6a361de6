//! The launches of a dense feed-forward network.

use redlite_backend::Result;

use super::products::{Dense, Operand};
use super::{Encoder, Loaded, threads_for};
use crate::abi::{Accumulate, Activate, FEW_TOKENS, Ptr};
use crate::driver::{Kernel, LaunchConfig};
use crate::geometry::Cut;
use crate::queue::Release;
use crate::scratch::Scratch;
use crate::weights::{BlockWeights, FfnWeights};

const ACTIVATE: Kernel<Activate> = Kernel::paired("activate");
const ACCUMULATE: Kernel<Accumulate> = Kernel::paired("accumulate");

impl Encoder<'_> {
    pub(super) fn ffn(&mut self, block: &BlockWeights, ffn: &FfnWeights, next_norm: Ptr<f32>) -> Result<()> {
        let (Loaded { model, scratch, .. }, tokens, width) = (self.loaded, self.outline.tokens, ffn.down.cols);
        let Scratch { projected, inner, inner_scales: scales, .. } = *scratch;
        self.queue.part = "FFN up";
        let opening = self.opening(block, &ffn.gate_and_up)?;
        self.dense(opening)?;
        let activate = Activate { projected, output: inner, scales, width: width as i32, activation: ffn.activation };
        self.queue.launch(
            ACTIVATE,
            LaunchConfig::new([tokens, 1, 1], threads_for(width)),
            Release::Early,
            &activate,
        )?;

        self.queue.part = "FFN down";
        self.dense(Dense { alone: true, ..Dense::new(&[ffn.down], tokens, Operand::Activations(inner), projected) })?;
        // A product that may norm for itself does so with other bits, which must not depend on what came before it.
        let may_norm_itself = tokens <= FEW_TOKENS && model.shape.hidden <= Cut::MOST_NORMED;
        let norm = self.norm_for_next(if may_norm_itself { Ptr::NULL } else { next_norm });
        let accumulate = Accumulate { outputs: projected, scales, norm, scale: block.scale };
        self.queue.launch(
            ACCUMULATE,
            LaunchConfig::new([tokens, 1, 1], self.norm_threads()),
            Release::Early,
            &accumulate,
        )
    }
}
