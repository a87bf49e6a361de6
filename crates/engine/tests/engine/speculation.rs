//! Guesses change the number of steps, and nothing else.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use redlite_engine::{Sampling, Speculation};

use crate::*;

const PASSAGE: usize = 300;

/// Copies the passage that is the prompt, with a change now and then.
fn copy_with_edits(history: &[u32]) -> u32 {
    if history.len().is_multiple_of(50) { next(history) } else { history[history.len() - PASSAGE] }
}

#[test]
fn a_copied_passage_takes_few_steps_and_is_the_same() {
    for state_bytes in [4096, 0] {
        let mut model = Scripted::new(VOCAB as usize, copy_with_edits);
        model.capacity.state_bytes = state_bytes;
        let (engine, prompt) = (start(&model, 1), text(0, PASSAGE));
        let drafting = |prompt| Request { speculation: Speculation::Lookup, ..request(prompt, 290) };
        let (tokens, summary) = engine.submit(drafting(&prompt)).unwrap().wait().unwrap();
        assert_eq!(tokens, continued(&prompt, 290, copy_with_edits));
        assert!(summary.accepted > 200 && summary.drafted > summary.accepted, "{summary:?}");
        assert_eq!(engine.stats().steps as usize, 290 - summary.accepted);

        // The state that it leaves is sound.
        let longer = [prompt.clone(), tokens].concat();
        let (tokens, summary) = engine.submit(drafting(&longer)).unwrap().wait().unwrap();
        assert_eq!((tokens, summary.cached_tokens), (continued(&longer, 290, copy_with_edits), longer.len() - 1));
    }
}

#[test]
fn a_seed_draws_the_same_answer_with_drafts_as_without() {
    let model = Scripted::with_logits(6, |history| {
        let mut logits = vec![0.0; 6];
        logits[history[history.len() - 4] as usize] = 4.0;
        logits[next(history) as usize % 6] += 1.0;
        logits
    });
    let engine = start(&model, 1);
    for seed in 0..10 {
        let sampling = Sampling {
            temperature: 1.0,
            repeat_penalty: 1.1,
            frequency_penalty: 0.002,
            seed: Some(seed),
            ..Sampling::GREEDY
        };
        let [plain, drafted, auto] = [Speculation::Off, Speculation::Lookup, Speculation::Auto].map(|speculation| {
            let request = Request { sampling: sampling.clone(), speculation, ..request(&[0, 1, 2, 3], 300) };
            engine.submit(request).unwrap().wait().unwrap()
        });
        assert!(plain.0 == drafted.0 && plain.0 == auto.0);
        assert!(plain.1.drafted == 0 && drafted.1.accepted > 30 && drafted.1.drafted > drafted.1.accepted);
    }
}

#[test]
fn a_seed_keeps_to_steps_that_have_the_bits_of_decoding() {
    let longest = Arc::new(AtomicUsize::new(0));
    let seen = longest.clone();
    let mut model = Scripted::new(VOCAB as usize, copy_with_edits).on_step(move |step| {
        let decoding = step.layout().spans.iter().filter(|span| span.position >= PASSAGE);
        decoding.for_each(|span| _ = seen.fetch_max(span.rows.len(), Ordering::Relaxed));
        Ok(())
    });
    for (alike_tokens, seed, expected) in [(4, Some(1), 4..=4), (1, Some(1), 1..=1), (1, None, 8..=16)] {
        model.alike_tokens = alike_tokens;
        let sampling = Sampling { seed, ..Sampling::GREEDY };
        let request = Request { sampling, speculation: Speculation::Lookup, ..request(&text(0, PASSAGE), 200) };
        start(&model, 1).submit(request).unwrap().wait().unwrap();
        assert!(expected.contains(&longest.swap(0, Ordering::Relaxed)), "{alike_tokens} {seed:?}");
    }
}

#[test]
fn a_stop_token_inside_a_draft_ends_the_answer_there() {
    let engine = start(&Scripted::new(20, |history| history[history.len() - 12]), 1);
    let prompt: Vec<u32> = (0..12).collect();
    let request = Request { stop_tokens: vec![6], speculation: Speculation::Lookup, ..request(&prompt, 100) };
    let (tokens, summary) = engine.submit(request).unwrap().wait().unwrap();
    assert_eq!((tokens, summary.generated_tokens, summary.drafted), (vec![0, 1, 2, 3, 4, 5], 7, 7));
}
