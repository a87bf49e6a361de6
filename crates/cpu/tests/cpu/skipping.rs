//! What is left out after the trunk's last mixer.

use redlite_backend::Step;
use redlite_gguf::BlockType;
use redlite_synth::{Mix, Random, Size, Spec};

use crate::*;

#[test]
fn tokens_without_logits_leave_their_keys_and_values_and_skip_the_rest_of_the_last_layer() {
    let size = Size { state_dim: 64, head_dim: 64, context: 1024, ..Size::MICRO };
    for spec in [Spec::qwen3next(), Spec::qwen3()] {
        let model = harness::open(&Spec { size, mix: Mix::All(BlockType::Q8_0), ..spec }.draft()).unwrap();
        let backend = &mut *load(fastest(), &model, &Options { streams: 99, ..options(true) });
        // The long prompts have chunks with no output, and the outputs of the second start in a chunk before its last.
        let prompts = [9, 600, 1, 700].map(|len| Random::new(len as u64).tokens(len, model.shape.vocab));
        let [whole, kept] = [true, false].map(|keeps_hidden| {
            let conversations = prompts.each_ref().map(|tokens| Conversation::new(backend, tokens.len()).unwrap());
            let spans = [(0, 0), (1, 98), (2, 1), (3, 0)]
                .map(|(i, outputs)| Span { outputs, ..conversations[i].span(&prompts[i]) });
            let step = Step::new(backend.plan(), &spans).unwrap().keeping_hidden(keeps_hidden);
            backend.forward(&step, model.trunk()).unwrap();
            let tokens = backend.read_hidden().unwrap().len() / model.shape.hidden;
            let logits: Vec<_> = (0..99).map(|row| backend.logits(row).unwrap().to_vec()).collect();
            let pages: Vec<_> =
                conversations.iter().flat_map(|c| &c.pages).map(|&page| backend.read_page(page).unwrap()).collect();
            (tokens, (logits, pages, backend.last_experts().unwrap()))
        });
        assert_eq!((whole.0, kept.0), (1310, 101));
        assert!(whole.1 == kept.1);
    }
}
