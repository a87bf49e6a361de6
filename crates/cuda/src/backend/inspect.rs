//! What checks need of the backend.

use redlite_backend::{Inspect, Result, Routing};
use redlite_model::Matrix;

use super::Cuda;
use crate::abi::{Choose, Ptr, STEP_COLS};
use crate::conversations::write_activations;
use crate::driver::DeviceMemory;
use crate::image::{Loader, Meter};
use crate::step::{Dense, Encoder, Loaded, Operand};
use crate::stored::columns;
use crate::weights::{BlockWeights, MoeWeights, OpWeights, Placer};

fn mixture(loaded: &Loaded, block: usize) -> (&BlockWeights, &MoeWeights) {
    let block = &loaded.dense.blocks[block];
    let OpWeights::Moe(moe) = &block.op else { panic!("only a mixture of experts has a router") };
    (block, moe)
}

impl Inspect for Cuda {
    fn write_hidden(&mut self, hidden: &[f32]) -> Result<()> {
        assert_eq!(hidden.len(), self.outline.tokens * self.loaded.model.shape.residual_width());
        self.flush()?;
        self.gpu.write(self.loaded.scratch.residual, hidden)
    }

    fn route(&mut self, block: usize) -> Result<Routing> {
        self.flush()?;
        let Self { gpu, loaded, queue, supply, batch, outline, .. } = self;
        let (block, moe) = mixture(loaded, block);
        Encoder::new(loaded, queue, supply.as_mut(), *batch, outline).route(block, moe)?;
        let (top_k, pairs) = (moe.top_k, outline.tokens * (moe.top_k + 1));
        let experts = gpu.read::<u32>(loaded.chosen(moe).cast(), pairs)?;
        let weights = gpu.read(loaded.scratch.route_weights, pairs)?;
        Ok(Routing {
            experts: experts.chunks(top_k + 1).flat_map(|places| &places[..top_k]).copied().collect(),
            weights: weights.chunks(top_k + 1).flat_map(|places| &places[..top_k]).copied().collect(),
            shared_gates: weights.chunks(top_k + 1).flat_map(|places| &places[top_k..moe.places()]).copied().collect(),
        })
    }

    fn mix(&mut self, block: usize, routing: &Routing) -> Result<()> {
        self.note(block)?;
        let Self { gpu, loaded, queue, supply, batch, outline, .. } = self;
        let (block, moe) = mixture(loaded, block);
        assert_eq!(routing.experts.len(), outline.tokens * moe.top_k);
        assert!(routing.experts.iter().all(|&expert| (expert as usize) < moe.experts()));
        let (mut experts, mut weights) = (Vec::new(), Vec::new());
        for (token, chosen) in routing.experts.chunks(moe.top_k).enumerate() {
            experts.extend(chosen.iter().chain([&0]).map(|&expert| expert as i32));
            weights.extend_from_slice(&routing.weights[token * moe.top_k..][..moe.top_k]);
            weights.push(routing.shared_gates.get(token).copied().unwrap_or(0.0));
        }
        gpu.write(loaded.chosen(moe), &experts)?;
        gpu.write(loaded.scratch.route_weights, &weights)?;
        let mut encoder = Encoder::new(loaded, queue, supply.as_mut(), *batch, outline);
        let outcome =
            encoder.experts(block, moe, Choose::default(), Ptr::NULL).and_then(|()| encoder.leave(block, None));
        let outcome = outcome.and_then(|()| encoder.count());
        self.after_launches(outcome)?;
        self.gpu.wait()
    }

    fn multiply(&mut self, matrix: &Matrix, input: &[f32]) -> Result<Vec<f32>> {
        let (gpu, exact, tokens) = (self.gpu.clone(), self.loaded.geometry.exact, input.len() / matrix.cols);
        let place = |start| {
            let mut placer = Placer::new(start, exact);
            (placer.matrix(matrix), placer.image)
        };
        let (stored, image) = place(0);
        let stride = columns(&[stored])[1];
        let arranged = 2 * tokens * matrix.cols.next_multiple_of(STEP_COLS);
        let [weights, inputs, outputs, arranged] = [image.bytes(), 4 * input.len(), 4 * tokens * stride, arranged]
            .map(|bytes| DeviceMemory::new(&gpu, bytes as u64));
        let (weights, inputs, outputs, arranged) = (weights?, inputs?, outputs?, arranged?);
        let (stored, image) = place(weights.start().0);
        let loader = Loader { gpu: &gpu, file: &self.loaded.model.file, threads: 1, meter: Meter::new(0, &|_, _| ()) };
        image.upload(&loader, weights.start())?;
        write_activations(&gpu, inputs.start(), input, exact)?;

        let (input, output) = (Operand::Activations(inputs.start()), outputs.start().cast());
        // The scratch need not have room for so many tokens, or so wide a matrix.
        let own = std::mem::replace(&mut self.loaded.scratch.arranged, arranged.start());
        let outcome = self.encoder().dense(Dense::new(&[stored], tokens, input, output));
        self.loaded.scratch.arranged = own;
        outcome?;
        Ok(gpu.read(output, tokens * stride)?.chunks(stride).flat_map(|row| &row[..matrix.rows]).copied().collect())
    }
}
