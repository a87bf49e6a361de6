//! The dispatches by which several residual streams become one input, as `hyper.wgsl` describes them.

use super::{Multiplication, Recorder, side_by_side};
use crate::kernel::{Epilogue, Kernel, Prologue};
use crate::scratch::SHORT_STEP;
use crate::weights::HyperWeights;

/// The streams that one thread of a GEMV can mix.
const MIXED_STREAMS: usize = 4;

impl Recorder<'_> {
    /// Leaves a block's input in the scratch, unless that is the residual stream itself.
    pub fn read_streams(&mut self, block: usize) {
        if let Some(hyper) = &self.weights.blocks[block].hyper {
            self.mix_streams(hyper, self.scratch.residual, 0);
        }
    }

    /// For the streams at an offset of the floats, and the norm at an address in the matrices' buffers.
    pub(super) fn mix_streams(&mut self, HyperWeights { lower, raise }: &HyperWeights, streams: usize, norm: u32) {
        let (shape, scratch, is_short) = (self.model.shape, self.scratch, self.tokens <= SHORT_STEP);
        let (image, mut args) = (raise[0].image, self.args(&[streams as u32]));
        args.at[7] = norm;
        let mut operands = side_by_side(lower, streams, scratch.lowered, scratch.lowered_stride);
        if is_short {
            operands.iter_mut().for_each(|(part, _)| (part.cols, part.slices) = (shape.hidden, shape.residual_streams));
        } else {
            self.push(Kernel::Hyper("measure"), image, args, [shape.residual_streams, self.tokens, 1]);
        }
        let prologue = if is_short { Prologue::Norm } else { Prologue::Streams };
        self.multiply(Multiplication { prologue, norm, ..Multiplication::plain(operands) });

        let mixes = is_short && raise.len() == 1 && shape.residual_streams == MIXED_STREAMS;
        let (output, epilogue) = if mixes { (streams, Epilogue::MIX) } else { (scratch.raised, Epilogue::STORE) };
        let operands = side_by_side(raise, scratch.lowered, output, shape.residual_width());
        self.multiply(Multiplication {
            prologue: Prologue::Lowered,
            norm,
            epilogue,
            ..Multiplication::plain(operands)
        });
        if !mixes {
            self.push(Kernel::Hyper("blend"), image, args, [shape.hidden.div_ceil(256), self.tokens, 1]);
        }
    }
}
