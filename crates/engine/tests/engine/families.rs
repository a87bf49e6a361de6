//! Families that keep more than keys, values and DeltaNet's state, on the CPU backend.

use redlite_engine::{Resources, Sampling, Speculation, StateDir};
use redlite_model::Model;
use redlite_synth::{Size, Spec};

use crate::*;

/// Windows, an indexer's groups, compressors and the ids before a span must all follow a conversation through what the
/// engine does.
#[test]
fn answers_are_the_same_after_drafts_a_shared_prefix_and_a_restart() {
    let size = Size { layers: 3, attention_every: 3, ..Size::MICRO };
    for spec in [Spec::gpt_oss(), Spec::qwen4exp(), Spec::deepseek4(), Spec::glm5_next()] {
        let (file, folder) = (Spec { size, ..spec }.temp(), tempfile::tempdir().unwrap());
        let model = Model::open(file.path()).unwrap();
        let load = |state_dir| {
            let resources = Resources { backend: Some("cpu".into()), threads: Some(1), ..Resources::default() };
            Engine::load(
                &model,
                &resources,
                &Scheduling { parallel: 2, state_dir, ..Scheduling::default() },
                &|_, _| (),
            )
            .unwrap()
        };
        // Among three tokens, prompt lookup always finds a draft, which is often wrong.
        let bias: Vec<_> = (3..size.vocab as u32).map(|token| (token, -1e4)).collect();
        let sampling = Sampling { temperature: 1.0, seed: Some(1), frequency_penalty: 0.5, bias, ..Sampling::GREEDY };
        let request =
            |prompt: &[u32], speculation| Request { speculation, sampling: sampling.clone(), ..request(prompt, 40) };

        let (plain, mut prompt) = (load(None), Vec::from_iter(text(1, 250).iter().map(|token| token % 3)));
        for restart in 0..2 {
            let engine = load(Some(StateDir { path: folder.path().to_owned(), limit: 1 << 26 }));
            for turn in 0..2 {
                let requests = vec![
                    request(&prompt, Speculation::Lookup),
                    Request { cache: false, ..request(&text(2, 9), Speculation::Off) },
                ];
                let (tokens, summary) = engine.submit_all(requests).unwrap().remove(0).wait().unwrap();
                let fresh = plain.submit(Request { cache: false, ..request(&prompt, Speculation::Off) });
                assert_eq!(tokens, fresh.unwrap().wait().unwrap().0, "{}", model.architecture);
                assert!(0 < summary.accepted && summary.accepted < summary.drafted, "{summary:?}");
                assert!(restart + turn == 0 || summary.cached_tokens + 50 > prompt.len(), "{summary:?}");
                prompt.extend(tokens);
            }
        }
    }
}
