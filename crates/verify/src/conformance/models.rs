//! Families, shapes and types.

use redlite_backend::KvType;
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_oracle::{Oracle, widen};
use redlite_synth::{Architecture, Mix, Random, Size, Spec};

use super::fixtures::{self, MICRO, SMALL, hybrid, steady, uneven};
use super::suite::{EVERY_KV, POSITION, Suite, USUAL_KV};
use crate::Result;
use crate::harness::{logits, open, with_and_without_scales};
use crate::parity::Stage;

/// Decoding, short steps, and steps of up to `count` tokens.
pub fn whole(suite: &mut Suite, spec: &Spec, count: usize) -> Result<()> {
    whole_model(suite, spec, &open(&spec.draft())?, count)
}

fn whole_model(suite: &mut Suite, spec: &Spec, model: &Model, count: usize) -> Result<()> {
    let tokens = Random::new(spec.seed).tokens(count, model.shape.vocab);
    let truth = Oracle::new(model).logits(&tokens)?;
    suite.each(model, &USUAL_KV, |suite, backend| {
        for (chunk, most) in [(1, 6), (3, 9), (5, 10), (64, count)] {
            let (what, end) = (format!("{:?}, seed {}, by {chunk}", spec.mix, spec.seed), most.min(count));
            suite.outputs(&what, &logits(backend, model, &tokens[..end], chunk)?, &truth[..end]);
        }
        Ok(())
    })
}

pub fn families(suite: &mut Suite) -> Result<()> {
    let has_own_case = |architecture: &Architecture| {
        architecture.is_latent() || matches!(architecture, Architecture::GptOss | Architecture::Qwen4Exp)
    };
    for architecture in Architecture::ALL.into_iter().filter(|found| !found.is_dense() && !has_own_case(found)) {
        let size = Size { layers: 2, ..SMALL };
        // Granite's head is tied.
        let spec = if architecture == Architecture::GraniteMoe { Spec::granitemoe() } else { hybrid(size) };
        for size in [size, steady(size)] {
            whole(suite, &Spec { architecture, size, ..spec.clone() }, 70)?;
        }
    }
    Ok(())
}

pub fn dense(suite: &mut Suite) -> Result<()> {
    for architecture in Architecture::ALL.into_iter().filter(|architecture| architecture.is_dense()) {
        whole(suite, &Spec { architecture, size: SMALL, ..Spec::qwen3() }, 70)?;
    }
    // With merged tensors.
    whole(suite, &fixtures::dense(SMALL), 70)?;
    // The calls about experts find none.
    let model = open(&fixtures::dense(SMALL).draft())?;
    suite.each(&model, &[KvType::F16], |suite, backend| {
        let truth = logits(backend, &model, &[1, 2], 1)?;
        let lists_none = backend.last_experts()?.is_empty() && backend.cached_experts()?.is_empty();
        let is_idle = !backend.warm()? && backend.held().experts == 0 && backend.expert_stats().misses == 0;
        suite.require(lists_none && is_idle, || "a dense model has experts".into());
        backend.limit_memory(0)?;
        backend.forget_experts()?;
        suite.same("a limit of 0", &logits(backend, &model, &[1, 2], 1)?, &truth);
        Ok(())
    })
}

pub fn yarn(suite: &mut Suite) -> Result<()> {
    let yarn = Some(redlite_synth::Yarn { factor: 4.0, original_context: MICRO.context / 4 });
    // Qwen3.5 turns only a part of each head.
    for spec in [Spec { size: Size { layers: 2, ..SMALL }, ..Spec::qwen3() }, fixtures::dense(SMALL)] {
        let spec = Spec { yarn, ..spec };
        whole(suite, &spec, 70)?;
        let model = open(&spec.draft())?;
        suite.each(&model, &EVERY_KV, |suite, backend| suite.stage(&model, backend, Stage::Mixer, 450))?;
    }
    Ok(())
}

pub fn block_shapes(suite: &mut Suite) -> Result<()> {
    let qwen3 = Spec { size: Size { layers: 3, ..SMALL }, ..Spec::qwen3() };
    for spec in [qwen3, hybrid(steady(SMALL))].map(uneven) {
        whole(suite, &spec, 70)?;
        let model = open(&spec.draft())?;
        suite.each(&model, &EVERY_KV, |suite, backend| suite.stage(&model, backend, Stage::Mixer, POSITION))?;
    }
    Ok(())
}

pub fn odd_shapes(suite: &mut Suite) -> Result<()> {
    let base = Size { vocab: 267, ..MICRO };
    let uneven_rows = Size { hidden: 96, shared_width: 160, ffn_width: 160, ..base };
    let sizes = [
        Size { heads: 6, kv_heads: 2, head_dim: 128, state_dim: 96, value_heads: 3, ..uneven_rows },
        Size { heads: 3, kv_heads: 3, head_dim: 96, state_dim: 256, expert_width: 96, experts: 130, top_k: 35, ..base },
        Size { heads: 8, head_dim: 256, state_dim: 128, key_heads: 2, value_heads: 2, experts: 5, top_k: 5, ..base },
        base,
    ];
    for size in sizes {
        whole(suite, &Spec { size, ..Spec::qwen3next() }, 40)?;
        whole(suite, &Spec { size, ..Spec::granitemoe() }, 10)?;
    }
    whole(suite, &fixtures::dense(sizes[0]), 40)
}

pub fn wide(suite: &mut Suite) -> Result<()> {
    whole(suite, &Spec { size: Size { context: MICRO.context, ..Size::WIDE }, ..Spec::qwen3next() }, 24)?;
    // Qwen3-32B's widths, one at a time.
    for (hidden, ffn_width) in [(256, 25_600), (5120, 256)] {
        whole(
            suite,
            &Spec { size: Size { layers: 1, hidden, ffn_width, ..SMALL }, mix: Mix::Q4KM, ..Spec::qwen3() },
            24,
        )?;
    }
    Ok(())
}

pub fn products(suite: &mut Suite) -> Result<()> {
    const COUNTS: [usize; 7] = [120, 1, 2, 3, 11, 40, 70];
    for &kind in BlockType::ALL {
        // An odd number of blocks leaves rows unaligned.
        let hidden = match kind.block_len() {
            256 => 768,
            64 => 320,
            _ => 352,
        };
        let size = Size { layers: 1, hidden, vocab: 301, experts: 2, ..MICRO };
        let model = open(&Spec { size, mix: Mix::All(kind), ..Spec::granitemoe() }.draft())?;
        let input = Random::new(1).floats(COUNTS[0] * hidden, 1.0);
        let truth = input.chunks(hidden).map(|x| Oracle::new(&model).multiply(&model.head, &widen(x)));
        let truth: Vec<_> = truth.collect::<redlite_oracle::Result<_>>()?;
        suite.each(&model, &USUAL_KV, |suite, backend| {
            for count in COUNTS {
                let found = backend.multiply(&model.head, &input[..count * hidden])?;
                let found: Vec<_> = found.chunks(size.vocab).map(<[_]>::to_vec).collect();
                let bound = if count <= 3 { suite.bounds().gemv } else { suite.bounds().gemm };
                suite.rows(
                    &format!("{} times {count} tokens", model.head.kind),
                    &found,
                    &truth[..count],
                    [bound, 1.5 * bound],
                );
            }
            Ok(())
        })?;
    }
    Ok(())
}

pub fn types(suite: &mut Suite) -> Result<()> {
    let size = Size { context: MICRO.context, ..Size::TINY };
    whole(suite, &Spec { size, ..Spec::qwen3next() }, 20)?;
    whole(suite, &Spec { size, mix: Mix::Every, ..Spec::qwen3next() }, 12)?;
    whole(suite, &Spec { size: steady(size), mix: Mix::Every, seed: 2, ..Spec::qwen3next() }, 12)?;
    whole(suite, &Spec { mix: Mix::Every, seed: 3, ..fixtures::dense(size) }, 12)?;
    // Routed experts have kernels of their own.
    let size = Size { layers: BlockType::ALL.len(), hidden: 256, expert_width: 256, experts: 3, ..MICRO };
    let model = open(&Spec { size, mix: Mix::ByLayer, ..Spec::granitemoe() }.draft())?;
    suite.each(&model, &USUAL_KV, |suite, backend| suite.stage(&model, backend, Stage::Routed, 0))
}

pub fn scales(suite: &mut Suite) -> Result<()> {
    let size = Size { hidden: 256, experts: 16, index_budget: MICRO.context, ..MICRO };
    for family in [Spec::qwen4exp(), Spec::gpt_oss(), Spec::qwen35()] {
        let spec = Spec { size, mix: Mix::All(BlockType::Q8_0), ..family };
        let [model, _] = with_and_without_scales(&spec)?;
        whole_model(suite, &spec, &model, 24)?;
        suite.each(&model, &[KvType::F16], |suite, backend| suite.stage(&model, backend, Stage::Block, POSITION))?;
    }
    Ok(())
}

pub fn stages(suite: &mut Suite) -> Result<()> {
    for spec in [hybrid(MICRO), fixtures::dense(MICRO)] {
        let model = open(&spec.draft())?;
        suite.each(&model, &USUAL_KV, |suite, backend| {
            Stage::of(&model).try_for_each(|stage| suite.stage(&model, backend, stage, POSITION))
        })?;
    }
    Ok(())
}
