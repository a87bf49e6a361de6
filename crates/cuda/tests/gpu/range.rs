//! Weights and inputs at the ends of what 16 bits hold.

use redlite_backend::{Draw, Error};
use redlite_gguf::BlockType::{self, *};
use redlite_model::Model;
use redlite_oracle::{Oracle, widen};
use redlite_synth::{Mix, Random, Size, Spec, TempModel, random_blocks};
use redlite_verify::harness::{error, logits};

use crate::{SMALL_GPU, WHOLE_GPU, load, no_gpu, options};

/// One layer of `kind`, in which a tensor's weights have a standard deviation of `spread`. Every token takes both
/// experts, so that rounding cannot change the choice.
fn model(kind: BlockType, name: &str, spread: f32) -> (TempModel, Model) {
    let size = Size { layers: 1, experts: 2, vocab: 304, ..Size::TINY };
    let mut draft = Spec { size, mix: Mix::All(kind), ..Spec::granitemoe() }.draft();
    let tensor = draft.tensor(name);
    assert_eq!(tensor.kind, kind);
    tensor.data = random_blocks(kind, tensor.shape.iter().product(), spread, &mut Random::new(1));
    let file = draft.temp();
    let model = Model::open(file.path()).unwrap();
    (file, model)
}

#[test]
fn large_iq_weights_give_the_right_answer_or_an_error() {
    if no_gpu() {
        return;
    }
    let cases = [IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS].into_iter().flat_map(|kind| {
        // The first are all below 16. Of the second some are past what halves can take, and of the last most are.
        [4.0, 15.0, 100.0].map(|spread| (kind, spread))
    });
    for ((kind, spread), name) in cases.flat_map(|case| ["attn_output", "ffn_down_exps"].map(|name| (case, name))) {
        let (_file, model) = model(kind, &format!("blk.0.{name}.weight"), spread);
        let tokens = Random::new(2).tokens(20, model.shape.vocab);
        let truth = Oracle::new(&model).logits(&tokens).unwrap();
        let mut refusals = 0;
        for (gpu, exact, counts) in
            [(WHOLE_GPU, true, &[2][..]), (WHOLE_GPU, false, &[1, 5, 20]), (SMALL_GPU, false, &[3, 20])]
        {
            let mut backend = load(gpu, &model, &options(exact));
            for &count in counts {
                let case = format!("{name} in {kind} of spread {spread}, {count} tokens on {gpu:?}, exact {exact}");
                for (row, found) in logits(&mut *backend, &model, &tokens[..count], count).unwrap().iter().enumerate() {
                    match backend.sample(&[Draw { row, ..Draw::GREEDY }]) {
                        Ok(_) => assert!(error(found, &truth[row]) < 3e-3, "{case}: {}", error(found, &truth[row])),
                        Err(refusal) => {
                            assert!(matches!(refusal, Error::NotANumber) && refusal.to_string().contains("--exact"));
                            assert!(spread > 4.0 && count > 1 && !exact, "{case}");
                            refusals += 1;
                        }
                    }
                }
            }
        }
        assert!(spread < 100.0 || refusals > 0, "{name} in {kind} no longer has a limit; say so in docs/cuda.md");
    }
}

#[test]
fn an_outlier_among_the_inputs_spoils_none_of_them() {
    if no_gpu() {
        return;
    }
    for kind in [IQ1_M, IQ2_XXS, Q4_K] {
        let (_file, model) = model(kind, "token_embd.weight", 0.05);
        let mut backend = load(SMALL_GPU, &model, &options(false));
        // Whole numbers have the scale of the largest input, so what the others add is the first to be lost.
        let mut input = Random::new(3).floats(3 * model.shape.hidden, 1.0);
        input.iter_mut().step_by(model.shape.hidden + 5).for_each(|outlier| *outlier = 64.0);
        let product = |x| Oracle::new(&model).multiply(&model.head, &widen(x)).unwrap();
        let truth: Vec<_> = input.chunks(model.shape.hidden).flat_map(product).collect();
        for count in [1, 3] {
            let found = backend.multiply(&model.head, &input[..count * model.shape.hidden]).unwrap();
            let error = error(&found, &truth[..found.len()]);
            assert!(error < 1.5e-3, "{kind}, {count} tokens: {error}");
        }
    }
}
