//! The ceiling on device memory.

use redlite_backend::{Error, Options};
use redlite_synth::{Size, Spec};
use redlite_verify::harness::{logits, open};

use crate::{WHOLE_GPU, load, no_gpu, options};

#[test]
fn conversations_stay_under_the_ceiling_and_reuse_memory() {
    if no_gpu() {
        return;
    }
    let size = Size { layers: 4, head_dim: 64, key_heads: 2, value_heads: 4, ..Size::MICRO };
    for spec in [Spec::qwen3next(), Spec::qwen35()] {
        let model = open(&Spec { size, ..spec }.draft()).unwrap();
        let asked = |vram| Options { vram: Some(vram), ..options(false) };
        let Err(Error::Budget { least, .. }) = redlite_cuda::plan(&model, &asked(1)) else {
            panic!("a byte is too little")
        };
        let mut backend = load(WHOLE_GPU, &model, &asked(least));
        let (capacity, tokens) = (backend.plan().capacity, [5, 6, 7]);
        let expected = logits(&mut *backend, &model, &tokens, 3).unwrap();

        let pages: Vec<_> = std::iter::from_fn(|| backend.new_page().ok()).collect();
        assert_eq!(pages.len() as u64, capacity.state_budget / capacity.page_bytes as u64);
        assert!(backend.new_state().is_err() && backend.peak_device_bytes() <= least);
        pages.into_iter().for_each(|page| backend.free_page(page));
        assert_eq!(logits(&mut *backend, &model, &tokens, 3).unwrap(), expected);
    }
}
