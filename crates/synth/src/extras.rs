//! Files that go beside a model, and tensors with known contents.

use half::f16;
use redlite_gguf::{BlockType, Metadata};

use crate::{Draft, Random, Spec, Tensor};

/// Enough to change every logit, and too little to drown the tokens.
const DIRECTION_SPREAD: f32 = 0.5;

impl Spec {
    /// A control vector in llama.cpp's format, with a random direction for each layer but the first.
    pub fn control_vector(&self) -> Draft {
        let mut metadata = Metadata::default();
        metadata.insert("general.architecture", "controlvector");
        metadata.insert("controlvector.model_hint", self.architecture.name());
        metadata.insert("controlvector.layer_count", self.size.layers as i32 - 1);
        let direction = |layer: usize| {
            let name = format!("direction.{layer}");
            let values = Random::named(self.seed, &name).floats(self.size.hidden, DIRECTION_SPREAD);
            let data = values.iter().flat_map(|value| value.to_le_bytes()).collect();
            Tensor { name, kind: BlockType::F32, shape: vec![self.size.hidden], data }
        };
        Draft { metadata, tensors: (1..self.size.layers).map(direction).collect(), shards: 1 }
    }
}

impl Draft {
    /// Multiplies each matrix of an F32 or Q8_0 tensor by some power of two, and adds a scale tensor that undoes it, and
    /// one for its inputs, as the converter does. The model's logits stay what they were.
    pub fn add_scales(&mut self, name: &str) {
        let (Tensor { kind, shape, data, .. }, mut random) = (self.tensor(name), Random::named(0, name));
        let matrices = if name.contains("_exps") { shape[2] } else { 1 };
        let factors: Vec<_> = (0..matrices).map(|_| (2 << random.below(4)) as f32).collect();
        let bytes = data.len() / factors.len();
        for (matrix, &factor) in data.chunks_mut(bytes).zip(&factors) {
            for block in matrix.chunks_mut(kind.block_bytes()) {
                match (*kind, block) {
                    (BlockType::F32, [a, b, c, d]) => {
                        [*a, *b, *c, *d] = (f32::from_le_bytes([*a, *b, *c, *d]) * factor).to_le_bytes();
                    }
                    (BlockType::Q8_0, [low, high, ..]) => {
                        [*low, *high] = (f16::from_le_bytes([*low, *high]) * f16::from_f32(factor)).to_le_bytes();
                    }
                    _ => panic!("{name} is {kind}"),
                }
            }
        }
        self.tensors.extend([".scale", ".input_scale"].map(|suffix| Tensor {
            name: name.replace(".weight", suffix),
            kind: BlockType::F32,
            shape: vec![factors.len()],
            data: factors.iter().flat_map(|factor| factor.recip().to_le_bytes()).collect(),
        }));
    }
}

impl Tensor {
    /// Gives every block of a Q6_K tensor a subnormal scale, which some devices would flush to zero. Every weight then
    /// has the value that is returned.
    pub fn fill_with_subnormal_q6_k(&mut self) -> f64 {
        assert_eq!(self.kind, BlockType::Q6_K);
        for block in self.data.chunks_mut(210) {
            // Every code is 63, which stands for 31; every factor is 2; the scale is 3 × 2^-24.
            block[..192].fill(0xff);
            block[192..208].fill(2);
            block[208..].copy_from_slice(&3u16.to_le_bytes());
        }
        31.0 * 2.0 * 3.0 / f64::from(1 << 24)
    }
}
