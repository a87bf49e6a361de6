//! Drafts of the MTP head, on the CPU backend.

use redlite_engine::{Error, Feed, Resources, Sampling, Speculation, for_each_logits, load_backend};
use redlite_gguf::BlockType;
use redlite_model::Model;
use redlite_oracle::{Oracle, narrow};
use redlite_synth::{Architecture, Mix, Mtp, Size, Spec, TensorLayout};

use crate::*;

/// Only so many tokens are ever likely, so that a random head is often right.
const LIKELY: usize = 3;

fn with_head(architecture: Architecture) -> Model {
    let layout = TensorLayout { mtp: Mtp::Stored, ..TensorLayout::default() };
    let mut draft =
        Spec { architecture, size: Size::MICRO, mix: Mix::All(BlockType::F32), layout, ..Spec::qwen3next() }.draft();
    draft.tensor("output.weight").data[LIKELY * Size::MICRO.hidden * 4..].fill(0);
    Model::open(draft.temp().path()).unwrap().with_mtp(None).unwrap()
}

fn resources() -> Resources {
    Resources { backend: Some("cpu".into()), threads: Some(1), exact: true, ..Resources::default() }
}

fn load(model: &Model, parallel: usize) -> Engine {
    Engine::load(model, &resources(), &Scheduling { parallel, ..Scheduling::default() }, &|_, _| ()).unwrap()
}

/// The penalty keeps a greedy answer out of loops.
fn varied(speculation: Speculation, prompt: &[u32], count: usize) -> Request {
    let bias = (LIKELY as u32..Size::MICRO.vocab as u32).map(|token| (token, -1e4)).collect();
    let sampling = Sampling { frequency_penalty: 0.5, bias, ..Sampling::GREEDY };
    Request { speculation, sampling, ..request(prompt, count) }
}

fn answer(engine: &Engine, request: Request) -> (Vec<u32>, Summary) {
    engine.submit(request).unwrap().wait().unwrap()
}

#[test]
fn the_heads_logits_match_the_oracle_in_any_chunks() {
    let (model, tokens) = (with_head(Architecture::Qwen35Moe), text(1, 70));
    let truth = Oracle::new(&model).mtp_logits(&tokens, tokens.len()).unwrap();
    let mut backend = load_backend(&model, &resources(), 1, &|_, _| ()).unwrap();
    for (chunk, first_output) in [(1, 0), (9, 30), (70, 69)] {
        let (feed, mut rows) = (Feed { tokens: &tokens, chunk: Some(chunk), first_output, mtp: true }, 0);
        let compare = |position: usize, logits: &[f32]| {
            rows += 1;
            assert!(logits.iter().zip(narrow(&truth[position])).all(|(a, b)| (a - b).abs() < 1e-4), "{position}");
            Ok::<_, Error>(())
        };
        for_each_logits(&model, backend.as_mut(), feed, compare).unwrap();
        assert_eq!(rows, tokens.len() - first_output);
    }
}

/// Which drafts are right depends on every hidden state, key and value that the head has been given.
#[test]
fn the_head_is_right_exactly_when_the_oracles_is() {
    for architecture in [
        Architecture::Qwen3Next,
        Architecture::Qwen3Moe,
        Architecture::Qwen4Exp,
        Architecture::DeepSeek4,
        Architecture::Glm5Next,
    ] {
        let (model, prompt, count) = (with_head(architecture), text(2, 40), 50);
        let engine = load(&model, 1);
        let (plain, _) = answer(&engine, Request { cache: false, ..varied(Speculation::Off, &prompt, count) });
        let (drafted, summary) = answer(&engine, varied(Speculation::Mtp, &prompt, count));
        assert_eq!(drafted, plain);
        wait_until(|| engine.expert_map().layers > 0);
        let map = engine.expert_map();
        assert_eq!((map.layers, map.cached.len()), (model.moes().count(), model.routed_experts()));

        let all = [&prompt[..], &plain].concat();
        let (mut known, mut expected, mut longest) = (prompt.len() + 1, (0, 0), 0);
        while known < all.len() {
            let drafts = (all.len() - known - 1).min(3);
            let logits = Oracle::new(&model).mtp_logits(&all[..known + drafts], known - 1).unwrap();
            let draft = |at: usize| redlite_backend::sampling::best(&narrow(&logits[at - 1]), 1)[0].0;
            let right = (known..known + drafts).take_while(|&at| draft(at) == all[at]).count();
            (known, expected, longest) =
                (known + right + 1, (expected.0 + drafts, expected.1 + right), longest.max(right));
        }
        assert_eq!((summary.drafted, summary.accepted), expected);
        assert!(summary.accepted > 5 && longest > 1, "{summary:?}");
    }
}

#[test]
fn a_seed_draws_the_same_answers_side_by_side_and_after_resuming() {
    let model = with_head(Architecture::Qwen3Next);
    let (engine, plain) = (load(&model, 4), load(&model, 1));
    // The longest is followed in several pieces.
    let mut prompts = [1, 63, 130, 1100].map(|len| text(len as u64, len));
    for turn in 0..4 {
        let ways = [Speculation::Mtp, Speculation::Off, Speculation::Auto, Speculation::Mtp];
        let sampled = |way, prompt: &[u32]| {
            let request = varied(way, prompt, 70);
            Request { sampling: Sampling { temperature: 1.0, seed: Some(turn as u64), ..request.sampling }, ..request }
        };
        let requests = prompts.iter().enumerate().map(|(n, prompt)| sampled(ways[(n + turn) % 4], prompt)).collect();
        for (n, (found, prompt)) in engine.submit_all(requests).unwrap().into_iter().zip(&mut prompts).enumerate() {
            let (tokens, summary) = found.wait().unwrap();
            assert_eq!(tokens, answer(&plain, Request { cache: false, ..sampled(Speculation::Off, prompt) }).0);
            assert!(ways[(n + turn) % 4] != Speculation::Mtp || summary.accepted > 0, "{summary:?}");
            assert!(turn == 0 || summary.cached_tokens + 4 >= prompt.len(), "{summary:?}");
            prompt.extend(tokens);
        }
    }
}

#[test]
fn a_model_without_a_head_refuses_to_draft_with_one() {
    let refusal = start(&model(), 1).submit(Request { speculation: Speculation::Mtp, ..request(&[1], 1) }).err();
    assert!(matches!(refusal, Some(error @ Error::NoMtp) if error.is_bad_request()));
}
