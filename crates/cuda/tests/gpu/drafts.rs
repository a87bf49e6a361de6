//! A step that checks a few drafted tokens gives them the bits of decoding.

use redlite_backend::Options;
use redlite_synth::{Mix, Random, Size, Spec};
use redlite_verify::harness::{Conversation, open};

use crate::{SMALL_GPU, WHOLE_GPU, load, no_gpu, options};

#[test]
fn a_few_tokens_have_the_bits_of_one() {
    if no_gpu() {
        return;
    }
    let size =
        Size { layers: 2, attention_every: 2, hidden: 512, head_dim: 64, state_dim: 64, experts: 8, ..Size::TINY };
    let specs = [
        Spec { size, mix: Mix::Every, ..Spec::qwen3next() },
        Spec { size: Size { state_dim: 128, head_dim: 256, ..size }, ..Spec::qwen3next() },
        Spec { size, ..Spec::gpt_oss() },
        Spec { size: Size { index_budget: 64, ..size }, ..Spec::qwen4exp() },
        Spec { size, ..Spec::qwen35() },
    ];
    let cached = Options { cache: Some(4 << 20), kv8: true, ..options(false) };
    for spec in specs {
        let (model, tokens) = (open(&spec.draft()).unwrap(), Random::new(1).tokens(74, spec.size.vocab));
        for (gpu, options) in [(WHOLE_GPU, &options(false)), (SMALL_GPU, &cached), (WHOLE_GPU, &options(true))] {
            let backend = &mut *load(gpu, &model, &Options { split: redlite_backend::Split::Never, ..options.clone() });
            // The steps cross into a page, into longer shares of the keys, and past the indexer's budget.
            let [one, rest @ ..] = [1, 2, 3, 4].map(|chunk| {
                let mut conversation = Conversation::new(backend, tokens.len()).unwrap();
                conversation.feed(backend, &model, &tokens[..61], 61).unwrap();
                conversation.feed(backend, &model, &tokens[61..], chunk).unwrap()
            });
            for (chunk, rows) in (2..).zip(rest) {
                let first = rows.iter().zip(&one).position(|(found, truth)| found != truth);
                assert_eq!(first, None, "{:?} by {chunk} on {gpu:?} with {options:?}", spec.architecture);
            }
        }
    }
}
