//! Families with arithmetic of their own, each through all that the other cases do to the rest.

use redlite_backend::{Input, KvType, Span};
use redlite_gguf::BlockType;
use redlite_model::ExpertTable;
use redlite_oracle::Oracle;
use redlite_synth::{Mix, Size, Spec, TensorLayout};

use super::fixtures::{self, MICRO, SMALL, steady, steered};
use super::suite::{EVERY_KV, POSITION, Suite};
use super::{batches, features, isolation, memory, models, pictures};
use crate::Result;
use crate::harness::{self, Conversation, open, written};
use crate::parity::Stage;

pub fn gpt_oss(suite: &mut Suite) -> Result<()> {
    let spec = |size| Spec { size, ..Spec::gpt_oss() };
    // A ring goes round within the longer prompts. The last layer has a window.
    let size = Size { layers: 3, heads: 8, ..SMALL };
    for size in [size, steady(Size { window: 128, ..size })] {
        models::whole(suite, &spec(size), 270)?;
        stages(suite, &spec(size))?;
    }
    // The published width is no multiple of 256.
    models::whole(suite, &spec(Size { layers: 2, hidden: 2880, expert_width: 96, ..size }), 24)?;
    models::whole(suite, &spec(Size { layers: 2, expert_width: 2880, ..size }), 24)?;
    conversations(suite, &spec(steady(Size { layers: 4, head_dim: 64, ..MICRO })), "blk.0.attn_v.weight")
}

pub fn qwen4exp(suite: &mut Suite) -> Result<()> {
    let spec = |size| Spec { size, ..Spec::qwen4exp() };
    // The table is in the second layer. Of a few groups, one that rounding changes weighs too much for any bound, so
    // rounded arithmetic is judged where the indexer chooses many, or all.
    let few = Size { attention_every: 4, heads: 6, kv_heads: 2, ..SMALL };
    let [many, all] = [200, few.context].map(|index_budget| Size { index_budget, ..few });
    let merged = TensorLayout { fused_ssm_in: true, ..TensorLayout::default() };
    models::whole(suite, &Spec { layout: merged, ..spec(steady(many)) }, 310)?;
    stages(suite, &spec(many))?;
    let published = Size { hidden: 2560, hyper_rank: 320, heads: 24, head_dim: 256, index_dim: 128, ..all };
    let published = Size { layers: 2, attention_every: 2, ngram_heads: 8, ngram_dim: 160, ..published };
    models::whole(
        suite,
        &Spec { types: vec![("hc_", BlockType::BF16), ("per_layer", BlockType::IQ4_NL)], ..spec(steady(published)) },
        24,
    )?;
    suite.exactly(|suite| {
        models::whole(suite, &spec(few), 150)?;
        stages(suite, &spec(few))?;
        pictures::places_of(suite, &spec(few))?;
        conversations(suite, &spec(steady(few)), "blk.1.ple_key.weight")
    })?;
    conversations(suite, &spec(steady(Size { attention_every: 2, ..all })), "blk.0.hc_ffn_down.weight")?;
    steering_and_drafts(suite, &spec(all), &spec(few))?;
    stand_in(suite, &spec(few))
}

pub fn deepseek4(suite: &mut Suite) -> Result<()> {
    // A layer has only a window, one has an indexer, and one has rows of 128 tokens. The first two choose by id.
    let spec = Spec { size: Size { layers: 3, leading_layers: 2, ..LATENT }, ..Spec::deepseek4() };
    latent(suite, &spec, Mix::DeepSeekQ2, "blk.1.attn_kv.weight")?;
    stand_in(suite, &spec)
}

pub fn glm5_next(suite: &mut Suite) -> Result<()> {
    let spec = Spec { size: Size { layers: 2, ..LATENT }, ..Spec::glm5_next() };
    latent(suite, &spec, Mix::GlmQ2, "blk.0.ssm_f_b.weight")
}

/// Heads that are no whole number of tasks.
const LATENT: Size = Size { heads: 6, index_heads: 5, index_dim: 32, ..MICRO };

/// As for Flash-Next, rounded arithmetic is judged where the indexer chooses many groups, or all.
fn latent(suite: &mut Suite, few: &Spec, published: Mix, tensor: &str) -> Result<()> {
    let spec = |size| Spec { size, ..few.clone() };
    let [many, all] = [200, few.size.context].map(|index_budget| Size { index_budget, ..few.size });
    stages(suite, &spec(many))?;
    let heads =
        Size { heads: 64, latent_dim: 512, head_dim: 256, output_groups: 8, index_heads: 64, index_dim: 128, ..all };
    let heads = steady(Size { layers: 2, hidden: 256, expert_width: 256, ..heads });
    models::whole(suite, &Spec { mix: published, ..spec(heads) }, 10)?;
    suite.exactly(|suite| conversations(suite, few, tensor))?;
    conversations(suite, &spec(steady(all)), tensor)?;
    steering_and_drafts(suite, &spec(all), few)
}

/// For a family whose indexer drops no tokens in one spec, and most in the other.
fn steering_and_drafts(suite: &mut Suite, all: &Spec, few: &Spec) -> Result<()> {
    features::stages_and_steps(suite, &steered(all, -1.5)?, &[Stage::Block])?;
    for spec in [all, few] {
        let model = open(&spec.draft())?.with_mtp(Some(written(&spec.mtp_file())?.path()))?;
        let check = |suite: &mut Suite| features::stages_and_steps(suite, &model, &[Stage::Mtp]);
        if spec == few { suite.exactly(check)? } else { check(suite)? }
    }
    Ok(())
}

/// For a table, a token that is given as an embedding has the id that stands in for it.
fn stand_in(suite: &mut Suite, spec: &Spec) -> Result<()> {
    let model = open(&spec.draft())?;
    let tokens = [model.ngrams().map_or(ExpertTable::STAND_IN, |ngrams| ngrams.hash.stand_in); 5];
    let (embeddings, truth) = (fixtures::embeddings(&model, &tokens)?, Oracle::new(&model).logits(&tokens)?);
    suite.each(&model, &[KvType::F32], |suite, backend| {
        let conversation = Conversation::new(backend, tokens.len())?;
        let span = Span { input: Input::Embeddings(&embeddings), ..conversation.span(&tokens) };
        suite.outputs("embeddings", &harness::step(backend, &model, &[span])?, &truth);
        Ok(())
    })
}

/// Every stage of `parity`, the mixers far into a conversation too, and the check of a GPU's first run.
fn stages(suite: &mut Suite, spec: &Spec) -> Result<()> {
    let model = open(&spec.draft())?;
    suite.each(&model, &EVERY_KV, |suite, backend| {
        suite.stage(&model, backend, Stage::Mixer, 440)?;
        if suite.kv != KvType::Q8 {
            Stage::of(&model).try_for_each(|stage| suite.stage(&model, backend, stage, POSITION))?;
        }
        suite.trial(&model, backend)
    })
}

/// All that the engine does with conversations. A NaN is planted in the tensor, which is in Q8_0.
fn conversations(suite: &mut Suite, spec: &Spec, tensor: &str) -> Result<()> {
    batches::ragged_of(suite, spec)?;
    memory::snapshots_of(suite, spec)?;
    memory::transfers_of(suite, spec)?;
    isolation::set_aside_of(suite, spec)?;
    isolation::nan_in(suite, spec, tensor)
}
