//! A token's logits are the same bits however it came to be computed.

use redlite_backend::KvType;
use redlite_gguf::BlockType;
use redlite_synth::{Architecture, Mix, Mtp, PerLayer, Random, Size, Spec, Yarn};

use crate::*;

/// The bits of the model's logits after a token, followed by those of its MTP head.
type Bits = Vec<u32>;

/// Runs a step as the engine does. Before layer `pause` it is set aside while another runs, and then taken up again.
fn run(backend: &mut dyn Backend, model: &Model, spans: &[Span], pause: Option<usize>) -> Vec<Bits> {
    let pauses = pause.filter(|&layer| layer < model.layers()).map(|layer| model.blocks_of(layer).start);
    let mut other = |backend: &mut dyn Backend| harness::logits(backend, model, &[1, 2, 3], 3).map(drop);
    let mut rows = harness::set_aside(backend, model, spans, pauses.as_slice(), &mut other).unwrap();
    if model.mtp.is_some() {
        let hidden = backend.read_hidden().unwrap();
        let drafts = harness::mtp_step(backend, model, spans, &hidden).unwrap();
        rows.iter_mut().zip(drafts).for_each(|(row, draft)| row.extend(draft));
    }
    assert!(rows.iter().flatten().all(|logit| logit.is_finite()));
    rows.into_iter().map(|row| row.into_iter().map(f32::to_bits).collect()).collect()
}

/// Decodes `len` tokens alone on one thread. Then feeds them in random ways, and demands the same bits.
fn check(spec: &Spec, isa: Isa, kv: KvType, len: usize) {
    const MOST_WRONG: usize = 5;
    let what = format!("{:?} in {:?} with {kv:?} on {}, seed {}", spec.architecture, spec.mix, isa.name(), spec.seed);
    let (file, mut random) = (spec.temp(), Random::new(spec.seed));
    let model = Model::open(file.path()).unwrap();
    let (vocab, options) = (model.shape.vocab, Options { kv8: kv == KvType::Q8, ..options(kv == KvType::F32) });
    let tokens = random.tokens(len, vocab);

    let mut backend = load(isa, &model, &Options { threads: 1, ..options });
    let (mut conversation, mut truth) = (Conversation::new(&mut *backend, len).unwrap(), Vec::new());
    for token in tokens.chunks(1) {
        truth.extend(run(&mut *backend, &model, &[conversation.span(token)], None));
        conversation.advance(token);
    }

    // With more than four threads no matrix is packed, and with more than two the experts' results are added apart.
    let backend = &mut *load(isa, &model, &Options { threads: [2, 2, 3, 5][random.below(4)], ..options });
    let mut conversation = Conversation::new(backend, len + MOST_WRONG).unwrap();
    while conversation.position < len {
        let (start, most) = (conversation.position, [2, 6, 20, 70, 70, 300][random.below(6)]);
        let right = (1 + random.below(most)).min(len - start);
        // A draft ends in tokens that are then taken back.
        let wrong = if random.below(3) == 0 { 1 + random.below(MOST_WRONG) } else { 0 };
        let fed = [&tokens[start..start + right], &random.tokens(wrong, vocab)].concat();
        let snapshot = [Snapshot { after: right, into: backend.new_state().unwrap() }];
        let outputs = 1 + random.below(right.min(50));

        let others = [0; 2].map(|_| {
            let len = [1, 1, 4, 40][random.below(4)];
            (Conversation::new(backend, len).unwrap(), random.tokens(len, vocab))
        });
        let others = others.iter().take(random.below(3));
        let mut spans: Vec<_> = others.map(|(other, tokens)| Span { outputs: 1, ..other.span(tokens) }).collect();
        let place = random.below(spans.len() + 1);
        spans.insert(place, Span { outputs: outputs + wrong, snapshots: &snapshot, ..conversation.span(&fed) });

        let found = run(backend, &model, &spans, Some(random.below(2 * model.layers())));
        let end = start + right;
        assert!(found[place..][..outputs] == truth[end - outputs..end], "{what}: tokens {start} to {end}");
        backend.free_state(std::mem::replace(&mut conversation.state, snapshot[0].into));
        conversation.advance(&fed[..right]);
        if random.below(3) == 0 {
            conversation.reload(backend).unwrap();
        }
    }
}

/// On every instruction set and type of page, with the architectures that are dense, or the others without latents,
/// in turn.
fn check_everywhere(base: &Spec, mixes: &[Mix]) {
    let kin = Architecture::ALL
        .into_iter()
        .filter(|other| other.is_dense() == base.architecture.is_dense() && !other.is_latent());
    let (architectures, mut seed): (Vec<_>, usize) = (kin.collect(), 0);
    for isa in Isa::available() {
        for (i, kv) in [KvType::F16, KvType::Q8, KvType::F16, KvType::F32].into_iter().enumerate() {
            // The default is tried on every mix, and the rest on one.
            for &mix in if i == 0 { mixes } else { &mixes[seed % mixes.len()..][..1] } {
                seed += 1;
                let architecture = architectures[seed % architectures.len()];
                let mut spec = Spec { architecture, mix, seed: seed as u64, ..base.clone() };
                if matches!(
                    architecture,
                    Architecture::Qwen3Next | Architecture::Qwen35Moe | Architecture::Qwen35 | Architecture::Qwen4Exp
                ) && seed % 3 > 0
                {
                    spec.layout.mtp = Mtp::Stored;
                }
                // The portable kernels are slow, so they get two pages, and the others enough for two splits.
                check(&spec, isa, kv, if isa.name() == "portable" && spec.size.hidden > 64 { 70 } else { 300 });
            }
        }
    }
}

#[test]
fn with_quantized_weights() {
    let size = Size { hidden: 256, head_dim: 64, experts: 4, ..Size::MICRO };
    check_everywhere(&Spec { size, ..Spec::qwen3next() }, &[Mix::Target, Mix::Every]);
}

#[test]
fn with_float_weights() {
    // A row is a run of 256 and a part of one.
    let size = Size { hidden: 288, experts: 4, ..Size::MICRO };
    let mixes = [BlockType::F16, BlockType::BF16, BlockType::F32].map(Mix::All);
    check_everywhere(&Spec { size, ..Spec::qwen3next() }, &mixes);
}

#[test]
fn with_a_router_that_makes_a_short_list() {
    let size = Size { experts: 70, heads: 6, kv_heads: 2, ..Size::MICRO };
    let types = vec![("ffn_gate_inp.", BlockType::BF16)];
    check_everywhere(&Spec { size, types, ..Spec::qwen3next() }, &[Mix::All(BlockType::Q8_0)]);
}

#[test]
fn with_dense_networks_yarn_and_a_shape_for_each_block() {
    // The first network is a slice and a part of one.
    let per_layer = PerLayer { heads: vec![2, 6], kv_heads: vec![1, 2], ffn_width: vec![2304, 256] };
    let (size, yarn) = (Size { hidden: 256, ..Size::MICRO }, Some(Yarn { factor: 4.0, original_context: 2048 }));
    check_everywhere(&Spec { size, per_layer, yarn, ..Spec::qwen3() }, &[Mix::Every, Mix::All(BlockType::F16)]);
}

#[test]
fn with_windows_of_any_width() {
    for (seed, window) in [(1, 1), (2, 64), (3, 100), (4, 128)] {
        let size = Size { layers: 3, window, experts: 70, ..Size::MICRO };
        let spec = Spec { size, seed, types: vec![("ffn_gate_inp.w", BlockType::BF16)], ..Spec::gpt_oss() };
        Isa::available().into_iter().for_each(|isa| check(&spec, isa, KvType::F16, 420));
    }
}

#[test]
fn with_an_indexer_that_chooses_more_than_one_task_takes() {
    let mut spec = Spec { size: Size { layers: 4, index_budget: 300, ..Size::MICRO }, ..Spec::qwen4exp() };
    spec.layout.mtp = Mtp::Stored;
    for (isa, kv) in Isa::available().into_iter().zip([KvType::F16, KvType::Q8].into_iter().cycle()) {
        check(&spec, isa, kv, 500);
    }
}

#[test]
fn with_latents_compressors_and_kda() {
    let size = Size { layers: 3, heads: 10, index_budget: 120, ..Size::MICRO };
    let kinds = [(KvType::F16, Mix::All(BlockType::Q8_0)), (KvType::Q8, Mix::GlmQ2), (KvType::F32, Mix::DeepSeekQ2)];
    for (seed, (isa, (kv, mix))) in (0..).zip(Isa::available().into_iter().zip(kinds.into_iter().cycle())) {
        for mut spec in [Spec::deepseek4(), Spec::glm5_next()].map(|spec| Spec { size, mix, seed, ..spec }) {
            spec.layout.mtp = if seed % 2 == 0 { Mtp::Stored } else { Mtp::Absent };
            check(&spec, isa, kv, 300);
        }
    }
}

#[test]
fn with_more_pages_than_the_splits_take_in_one_round() {
    let spec = Spec { size: Size { layers: 1, heads: 1, ..Size::MICRO }, ..Spec::granitemoe() };
    check(&spec, fastest(), KvType::F16, 4300);
}

#[test]
fn a_page_of_any_magnitude_is_written_back_as_it_was_read() {
    let file = Spec { size: Size { layers: 1, head_dim: 256, ..Size::MICRO }, ..Spec::granitemoe() }.temp();
    let (model, mut random) = (Model::open(file.path()).unwrap(), Random::new(1));
    let rows = (0..2 * PAGE_TOKENS).flat_map(|row| random.floats(256, 0.8f32.powi(row as i32 - 45)));
    let numbers: Vec<_> = rows.collect();
    for isa in Isa::available() {
        for (kv8, bound) in [(false, 3e-4), (true, 6e-3)] {
            let mut backend = load(isa, &model, &Options { kv8, ..options(false) });
            let page = backend.new_page().unwrap();
            let held = backend.write_page(page, &numbers).and_then(|()| backend.read_page(page)).unwrap();
            for (held, given) in held.chunks(256).zip(numbers.chunks(256)).take(PAGE_TOKENS) {
                assert!(error(held, &redlite_oracle::widen(given)) < bound, "{}, kv8 {kv8}", isa.name());
            }
            // Saved state takes half the room only if they all are F16 numbers.
            assert!(kv8 || held.iter().all(|&number| half::f16::from_f32(number).to_f32() == number));
            let again = backend.write_page(page, &held).and_then(|()| backend.read_page(page)).unwrap();
            assert!(again == held, "{}, kv8 {kv8}", isa.name());
        }
    }
}
