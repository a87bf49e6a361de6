//! Describes sound, unusual and broken files.

use std::fs;

use redlite_gguf::BlockType::{self, F32, IQ2_XS, Q8_0};
use redlite_gguf::{Header, Value};
use redlite_model::{Error, HeadOrder, Matrix, Model, Op};
use redlite_synth::{Architecture, Draft, Head, Mtp, PerLayer, Size, Spec, Tensor, TensorLayout, Yarn, fuzz};

fn micro() -> Spec {
    Spec { size: Size::MICRO, ..Spec::qwen3next() }
}

fn open(draft: &Draft) -> Result<Model, Error> {
    Model::open(draft.temp().path())
}

fn problems(draft: &Draft) -> Vec<String> {
    match open(draft) {
        Err(Error::Structure { problems, .. }) => problems,
        other => panic!("expected a broken structure, not {:?}", other.map(|model| model.shape)),
    }
}

fn add(draft: &mut Draft, name: &str) {
    draft.tensors.push(Tensor { name: name.into(), kind: F32, shape: vec![1], data: vec![0; 4] });
}

fn drop_all(draft: &mut Draft, prefix: &str) {
    draft.tensors.retain(|tensor| !tensor.name.starts_with(prefix));
}

/// The stored bytes of every matrix, as a backend reads them.
fn weights(model: &Model) -> Vec<(BlockType, Vec<u8>)> {
    let experts =
        model.moes().flat_map(|moe| moe.routed.tensors().map(|t| (0..moe.experts()).map(|e| t.matrix(e)))).flatten();
    let layers = model.blocks.iter().flat_map(|block| block.dense_matrices()).cloned().chain(experts);
    let read = |matrix: Matrix| (matrix.kind, matrix.read(&model.file).unwrap());
    layers.chain([model.embedding.clone(), model.head.clone()]).map(read).collect()
}

#[test]
fn four_iq2_xs_experts_are_sliced_at_the_right_offsets() {
    let size = Size { layers: 1, experts: 4, expert_width: 512, ..Size::TINY };
    let mut draft = Spec { size, types: vec![("_exps", IQ2_XS)], ..Spec::qwen3next() }.draft();
    let file = draft.temp();
    let (model, bytes) = (Model::open(file.path()).unwrap(), fs::read(file.path()).unwrap());
    assert_eq!(model.file.metadata().u64("general.alignment"), Some(32));

    // 256 × 512 weights are 512 blocks of 74 bytes.
    const SLICE: usize = 37_888;
    let routed = &model.moes().next().unwrap().routed;
    assert_eq!((routed.expert_bytes(), model.routed_expert_bytes()), (3 * SLICE, 12 * SLICE as u64));
    for tensor in routed.tensors() {
        let data = &draft.tensor(&tensor.name).data;
        let start = bytes.windows(74).position(|window| window == &data[..74]).unwrap();
        assert_eq!(start % 32, 0);
        for expert in 0..4 {
            let extent = tensor.extent(expert);
            assert_eq!((extent.offset as usize, extent.len), (start + expert * SLICE, SLICE));
            assert!(tensor.matrix(expert).read(&model.file).unwrap() == data[expert * SLICE..][..SLICE]);
        }
    }
}

#[test]
fn every_layout_gives_the_same_weights() {
    let plain = TensorLayout { head: Head::Copied, ..TensorLayout::default() };
    let spec = |layout| Spec { layout, size: Size { key_heads: 2, value_heads: 6, ..Size::MICRO }, ..micro() };
    let expected = open(&spec(plain).draft()).unwrap();
    for layout in [
        TensorLayout { shards: 3, ..plain },
        TensorLayout { head: Head::Tied, ..plain },
        TensorLayout { fused_ssm_in: true, ..plain },
        TensorLayout { fused_gate_up: true, ..plain },
        TensorLayout { alignment: 1, ..plain },
        TensorLayout { alignment: 4096, ..plain },
        TensorLayout { mtp: Mtp::Counted, ..plain },
        TensorLayout { mtp: Mtp::Stored, fused_gate_up: true, fused_ssm_in: true, shards: 2, ..plain },
    ] {
        let model = Model::open(spec(layout).temp().shards().last().unwrap()).unwrap();
        assert!(model.shape == expected.shape && weights(&model) == weights(&expected), "{layout:?}");
    }
}

#[test]
fn every_architecture_opens_with_its_attention_matrices_apart_or_fused() {
    for architecture in Architecture::ALL {
        let mut draft = Spec { architecture, ..micro() }.draft();
        let apart = open(&draft).unwrap();
        draft.fuse_attention();
        assert!(apart.architecture == architecture.name() && weights(&open(&draft).unwrap()) == weights(&apart));
    }
}

#[test]
fn value_heads_find_their_key_heads_in_each_architecture_s_order() {
    let size = Size { key_heads: 2, value_heads: 6, ..Size::MICRO };
    for (architecture, expected) in
        [(Architecture::Qwen3Next, [0, 0, 0, 1, 1, 1]), (Architecture::Qwen35Moe, [0, 1, 0, 1, 0, 1])]
    {
        let model = open(&Spec { architecture, size, ..micro() }.draft()).unwrap();
        let Op::DeltaNet(net) = &model.blocks[0].op else { panic!("the first block is recurrent") };
        let shape = net.shape;
        assert_eq!(std::array::from_fn(|head| shape.key_head(head)), expected);
    }
}

#[test]
fn an_mtp_block_is_known_by_its_tensors_too() {
    let mut draft = Spec { layout: TensorLayout { mtp: Mtp::Stored, ..TensorLayout::default() }, ..micro() }.draft();
    draft.metadata.remove("qwen3next.nextn_predict_layers").unwrap();
    assert_eq!(open(&draft).unwrap().layers(), 2);
}

#[test]
fn layers_are_classified_by_their_tensors_and_never_by_the_interval() {
    let mut draft = Spec { size: Size { layers: 6, attention_every: 3, ..Size::MICRO }, ..micro() }.draft();
    draft.set("full_attention_interval", 4u32);
    draft.tensor("blk.1.post_attention_norm.weight").name = "blk.1.attn_post_norm.weight".into();
    let model = open(&draft).unwrap();
    let kinds: Vec<_> = (0..6).map(|layer| model.blocks[model.blocks_of(layer).start].op.name()).collect();
    assert_eq!(kinds, ["DeltaNet", "DeltaNet", "attention"].repeat(2));
    assert_eq!(model.file.reads(), 0);
}

#[test]
fn a_file_s_sampling_advice_wins_unless_it_is_nonsense() {
    let mut draft = micro().draft();
    draft.metadata.insert("general.sampling.temp", 1.0f32);
    draft.metadata.insert("general.sampling.top_k", 40i32);
    draft.metadata.insert("general.sampling.top_p", f32::NAN);
    let advice = open(&draft).unwrap().recommended;
    assert_eq!((advice.temperature, advice.top_k, advice.top_p), (1.0, 40, 0.8));
}

#[test]
fn an_unknown_architecture_is_named_with_the_known_ones() {
    let mut draft = micro().draft();
    draft.metadata.insert("general.architecture", "llama");
    let message = open(&draft).unwrap_err().to_string();
    assert!(message.contains("model.gguf: the architecture \"llama\"") && message.contains("qwen3next"), "{message}");
}

#[test]
fn every_bad_key_is_named() {
    for (key, value, expected) in [
        ("block_count", 0, "qwen3next.block_count is 0, outside 1 to 1024"),
        ("block_count", 1, "layer 1 is beyond the 1 that block_count gives"),
        ("block_count", 3, "layer 2 has no tensors"),
        ("nextn_predict_layers", 2, "nextn_predict_layers is 2"),
        ("embedding_length", 48, "embedding_length is 48, not a multiple of 32"),
        ("embedding_length", u32::MAX, "outside 1 to 65536"),
        ("context_length", 0, "context_length is 0"),
        ("expert_used_count", 9, "expert_used_count is 9, outside 1 to 8"),
        ("attention.head_count_kv", 3, "head_count_kv is 3, outside 1 to 2"),
        ("attention.key_length", 512, "key_length is 512, outside 1 to 256"),
        ("attention.value_length", 64, "value_length is 64"),
        ("attention.layer_norm_rms_epsilon", 0, "epsilon is missing or is not a positive number"),
        ("rope.dimension_count", 7, "rope.dimension_count is odd"),
        ("ssm.conv_kernel", 3, "conv_kernel is 3"),
        ("ssm.group_count", 3, "2 value heads cannot share 3 key heads"),
        ("ssm.inner_size", 32, "inner_size is 32"),
    ] {
        let mut draft = micro().draft();
        draft.set(key, value);
        let found = problems(&draft);
        assert!(found[0].contains(expected), "{found:?} lacks {expected:?}");
    }
}

#[test]
fn every_bad_structure_is_named() {
    type Damage = fn(&mut Draft);
    let cases: [(Damage, &str); 14] = [
        (|d| d.set("expert_count", "8"), "qwen3next.expert_count is missing or is not a whole number"),
        (
            |d| {
                [("attention.head_count", 3u32), ("attention.head_count_kv", 2)]
                    .into_iter()
                    .for_each(|(k, n)| d.set(k, n))
            },
            "3 heads cannot share 2",
        ),
        (
            |d| {
                d.set("rope.scaling.type", "longrope");
                d.set("rope.scaling.factor", 4f32)
            },
            "RoPE scaling \"longrope\"",
        ),
        (|d| drop_all(d, "token_embd"), "tensor token_embd.weight is missing"),
        (|d| d.tensor("token_embd.weight").shape = vec![64 * 512], "is not a matrix"),
        (|d| drop_all(d, "blk.0."), "layer 0 has no tensors"),
        (|d| drop_all(d, "blk.0.ssm_"), "layer 0 is of an unknown kind"),
        (|d| add(d, "blk.1.ssm_a"), "layer 1 mixes recurrent and attention tensors"),
        (|d| drop_all(d, "blk.1.attn_norm"), "tensor blk.1.attn_norm.weight is missing"),
        (|d| drop_all(d, "blk.0.post_attention_norm"), "tensor blk.0.post_attention_norm.weight is missing"),
        (|d| drop_all(d, "blk.0.ffn_gate_inp."), "tensor blk.0.ffn_gate_inp.weight is missing"),
        (|d| d.tensor("blk.1.ffn_up_exps.weight").shape.swap(0, 1), "has shape [32, 64, 8], not [64, 32, 8]"),
        (|d| add(d, "blk.1.attn_q.bias"), "tensor \"blk.1.attn_q.bias\" is no part of a qwen3next model"),
        (
            |d| {
                let norm = d.tensor("output_norm.weight");
                (norm.kind, norm.data) = (Q8_0, vec![0; 68])
            },
            "has type Q8_0, not F32",
        ),
    ];
    for (damage, expected) in cases {
        let mut draft = micro().draft();
        damage(&mut draft);
        let found = problems(&draft);
        assert!(found.len() == 1 && found[0].contains(expected), "{found:?} is not only {expected:?}");
    }

    let mut granite = Spec { size: Size::MICRO, ..Spec::granitemoe() }.draft();
    granite.tensors.retain(|tensor| !tensor.name.starts_with("blk.0.attn_") || tensor.name.contains("norm"));
    add(&mut granite, "blk.0.ssm_a");
    assert_eq!(problems(&granite), ["layer 0 is recurrent, which no granitemoe layer is"]);
}

#[test]
fn no_tensor_is_optional_and_all_missing_ones_are_listed() {
    let whole = micro().draft();
    let names: Vec<_> = whole.tensors.iter().map(|t| t.name.clone()).filter(|name| name.starts_with("blk.")).collect();
    let mut bare = whole.clone();
    for name in &names {
        let mut draft = whole.clone();
        draft.remove(name);
        assert_eq!(problems(&draft), [format!("tensor {name} is missing")]);
    }
    bare.tensors.retain(|t| !t.name.starts_with("blk.") || ["blk.0.ssm_a", "blk.1.attn_v.weight"].contains(&&*t.name));
    assert_eq!(problems(&bare).len(), names.len() - 2);
}

#[test]
fn fuzz_gguf() {
    let size = Size { hidden: 32, heads: 1, output_groups: 1, experts: 2, top_k: 1, vocab: 266, ..Size::MICRO };
    let fused = TensorLayout { fused_ssm_in: true, fused_gate_up: true, mtp: Mtp::Stored, ..TensorLayout::default() };
    let specs = [
        micro(),
        Spec { layout: fused, ..micro() },
        Spec::granitemoe(),
        Spec::gpt_oss(),
        Spec::qwen4exp(),
        Spec::deepseek4(),
        Spec::glm5_next(),
    ];
    let samples = specs.map(|spec| {
        let mut draft = Spec { size, ..spec }.draft();
        // Long lists would draw most of the mutations.
        draft.metadata.insert("tokenizer.ggml.tokens", vec![String::from("a"); 2]);
        draft.metadata.insert("tokenizer.ggml.token_type", vec![1i32; 2]);
        draft.metadata.remove("tokenizer.chat_template");
        let bytes = fs::read(draft.temp().path()).unwrap();
        let header_len = Header::parse(&bytes[..], bytes.len() as u64).unwrap().tensors[0].offset as usize;
        fuzz::Sample { bytes, header_len }
    });
    let file = micro().temp();
    let (accepted, refused) = fuzz::run(&samples, 4000, |bytes| {
        let Ok(header) = Header::parse(bytes, bytes.len() as u64) else { return false };
        assert!(header.tensors.iter().all(|tensor| tensor.offset + tensor.len as u64 <= bytes.len() as u64));
        fs::write(file.path(), bytes).unwrap();
        Model::open(file.path()).is_ok_and(|model| !weights(&model).is_empty())
    });
    assert!(accepted > 0 && refused > 0);
}

#[test]
fn keys_that_change_the_arithmetic_are_refused_by_name_unless_neutral() {
    let qwen35 = Spec { architecture: Architecture::Qwen35Moe, ..micro() };
    let granite = Spec { size: Size::MICRO, ..Spec::granitemoe() };
    let cases: [(&Spec, &str, Value, Value); 11] = [
        (&micro(), "qwen3next.norm_top_k_prob", false.into(), true.into()),
        (&micro(), "qwen3next.rope.freq_base_swa", 1e4f32.into(), 1e7f32.into()),
        (&micro(), "prism.hadamard.tied_output", true.into(), false.into()),
        (&micro(), "qwen3next.attention.causal", false.into(), true.into()),
        (&micro(), "qwen3next.expert_group_count", 4u32.into(), 1u32.into()),
        (&micro(), "qwen3next.rope.scaling.factor", 2f32.into(), 1f32.into()),
        (&micro(), "qwen3next.rope.scale_linear", 2f32.into(), 0f32.into()),
        (&micro(), "qwen3next.rope.scaling.attn_factor", 1.2f32.into(), 1f32.into()),
        (&granite, "granitemoe.rope.scaling.finetuned", false.into(), true.into()),
        (&granite, "granitemoe.expert_group_count", 2u32.into(), 0u32.into()),
        (&qwen35, "qwen35moe.rope.dimension_sections", vec![1, 1, 1, 1].into(), vec![11, 11, 10, 0].into()),
    ];
    for (spec, key, active, neutral) in cases {
        let mut draft = spec.draft();
        draft.metadata.insert(key, neutral);
        open(&draft).unwrap();
        draft.metadata.insert(key, active);
        assert!(matches!(&problems(&draft)[..], [only] if only.contains(key)), "{key}");
    }
}

#[test]
fn a_stretch_that_a_copy_has_not_reached_is_refused_and_weights_that_are_zero_are_not() {
    let mut draft = Spec { size: Size::TINY, ..Spec::qwen3next() }.draft();
    let file = draft.temp();
    let (bytes, model) = (fs::read(file.path()).unwrap(), Model::open(file.path()).unwrap());
    let start_of = |layer: usize| model.blocks[2 * layer].norm.as_ref().unwrap().extent.offset as usize;
    let stretches = (1..10)
        .map(|tenth| bytes.len() * tenth / 10 / 4096 * 4096)
        .flat_map(|start| [start..bytes.len(), start..start + bytes.len() / 20]);
    for stretch in stretches.chain([start_of(1)..start_of(2), start_of(0)..bytes.len()]) {
        let mut holed = bytes.clone();
        holed[stretch.clone()].fill(0);
        fs::write(file.path(), holed).unwrap();
        let refusal = Model::open(file.path()).map(drop).expect_err(&format!("{stretch:?}"));
        assert!(refusal.to_string().contains("is incomplete"), "{refusal}");
    }

    for tensor in &mut draft.tensors {
        let row = tensor.kind.bytes_for(tensor.shape[0]);
        match tensor.name.as_str() {
            "token_embd.weight" | "output.weight" => tensor.data[100 * row..].fill(0),
            name if name.contains("_exps") || name.contains("ssm_out") => tensor.data.fill(0),
            _ => {}
        }
    }
    open(&draft).unwrap();
}

#[test]
fn merged_delta_net_tensors_give_the_same_weights() {
    let spec =
        |fused_ssm_in| Spec { layout: TensorLayout { fused_ssm_in, ..TensorLayout::default() }, ..Spec::qwen35() };
    let [merged, apart] = [true, false].map(|merged| open(&spec(merged).draft()).unwrap());
    assert!(merged.file.tensor("blk.0.ssm_beta_alpha.weight").is_some() && weights(&merged) == weights(&apart));
}

#[test]
fn ollama_s_qwen_layouts_give_the_same_model() {
    let order = |model: &Model| match &model.blocks[0].op {
        Op::DeltaNet(net) => net.shape.order,
        _ => panic!("the first block is recurrent"),
    };
    for architecture in [Architecture::Qwen3Next, Architecture::Qwen35Moe, Architecture::Qwen35] {
        let spec = Spec { architecture, ..micro() };
        let (mut draft, stock) = (spec.draft(), open(&spec.draft()).unwrap());
        draft.set("attention.head_count_kv", vec![0u32, 1]);
        draft.set("rope.dimension_sections", vec![2, 1, 1]);
        draft.tensor("blk.0.ssm_dt.bias").name = "blk.0.ssm_dt".into();
        for name in ["v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight", "mtp.layers.0.attn_q.weight"] {
            add(&mut draft, name);
        }
        let model = open(&draft).unwrap();
        assert!(weights(&model) == weights(&stock) && order(&model) == order(&stock) && !model.stores_mtp());
        // A stock file of the head still fits it.
        assert_eq!(model.with_mtp(Some(spec.mtp_file().temp().path())).unwrap().mtp_blocks(), 4..6);
        for (is_reordered, expected) in [(false, HeadOrder::Grouped), (true, HeadOrder::Tiled)] {
            draft.set("ssm.v_head_reordered", is_reordered);
            assert_eq!(order(&open(&draft).unwrap()), expected);
        }
    }
}

#[test]
fn each_block_has_its_own_shape() {
    let per_layer = PerLayer { heads: vec![4, 2], kv_heads: vec![2, 1], ffn_width: vec![512, 256] };
    let mut draft = Spec { per_layer, ..Spec::qwen3() }.draft();
    let size = |block: &redlite_model::Block| match &block.op {
        Op::Attention(attention) => [attention.shape.heads, attention.shape.kv_heads],
        Op::Ffn(ffn) => [ffn.width(), 0],
        _ => panic!("Qwen3 has no other"),
    };
    assert_eq!(Vec::from_iter(open(&draft).unwrap().blocks.iter().map(size)), [[4, 2], [512, 0], [2, 1], [256, 0]]);
    for (key, list, expected) in [
        ("attention.head_count_kv", vec![2, 0], "layer 1 has attention tensors, but a head count of 0"),
        ("attention.head_count_kv", vec![2], "lists 1 numbers, not one for each layer"),
        ("feed_forward_length", vec![512, -1], "lists a number outside 0 to 65536"),
    ] {
        let sound = draft.metadata.insert(format!("qwen3.{key}"), list).unwrap();
        assert!(matches!(&problems(&draft)[..], [only] if only.contains(expected)), "{expected}");
        draft.set(key, sound);
    }
}

#[test]
fn yarn_stretches_the_context_and_lengthens_heads() {
    let mut draft = Spec { yarn: Some(Yarn { factor: 4.0, original_context: 32 }), ..Spec::qwen3() }.draft();
    draft.set("context_length", 32u32);
    let model = open(&draft).unwrap();
    let Op::Attention(attention) = &model.blocks[0].op else { panic!("the first block is attention") };
    assert_eq!(model.shape.context, 128);
    assert!((attention.shape.rope.magnitude() - 1.138_629).abs() < 1e-6);
}

#[test]
fn gpt_oss_has_a_window_in_every_other_layer_and_an_unrounded_ramp_unless_its_file_says_otherwise() {
    let mut draft = Spec { size: Size { layers: 3, ..Size::MICRO }, ..Spec::gpt_oss() }.draft();
    let attentions = |draft: &Draft| -> Vec<_> {
        let blocks = open(draft).unwrap().blocks.into_iter();
        blocks
            .filter_map(|block| if let Op::Attention(attention) = block.op { Some(attention) } else { None })
            .collect()
    };
    let found = attentions(&draft);
    assert_eq!(Vec::from_iter(found.iter().map(|attention| attention.shape.window)), [Some(24), None, Some(24)]);
    assert!(!found[1].shape.rope.yarn.unwrap().truncate);
    draft.set("rope.scaling.yarn_truncate", true);
    assert!(attentions(&draft)[1].shape.rope.yarn.unwrap().truncate);

    let [query, key, value] = ["q", "k", "v"].map(|role| draft.remove(&format!("blk.0.attn_{role}.bias")).unwrap());
    let data = [&query.data[..], &key.data, &value.data].concat();
    draft.tensors.push(Tensor { name: "blk.0.attn_qkv.bias".into(), shape: vec![128], data, ..query });
    let model = open(&draft).unwrap();
    let Op::Attention(attention) = &model.blocks[0].op else { panic!("the first block is attention") };
    let stored = attention.value.bias.as_ref().unwrap().read(&model.file).unwrap();
    assert_eq!(Vec::from_iter(stored.into_iter().flat_map(f32::to_le_bytes)), value.data);

    draft.remove("blk.1.ffn_up_exps.bias");
    assert_eq!(problems(&draft), ["tensor blk.1.ffn_up_exps.bias is missing"]);
    draft.set("attention.sliding_window_pattern", 3u32);
    assert!(problems(&draft)[0].contains("sliding_window_pattern is 3"));
}

fn flash_next() -> Spec {
    Spec { size: Size { layers: 3, attention_every: 3, ..Size::MICRO }, ..Spec::qwen4exp() }
}

#[test]
fn flash_next_is_the_same_merged_or_apart_and_its_table_is_no_dense_matrix() {
    let layout = TensorLayout { fused_ssm_in: true, ..TensorLayout::default() };
    let [apart, merged] = [flash_next(), Spec { layout, ..flash_next() }].map(|spec| open(&spec.draft()).unwrap());
    assert!(merged.file.tensor("blk.2.hc_ffn_down_inject.weight").is_some() && weights(&merged) == weights(&apart));
    let kinds: Vec<_> = apart.blocks.iter().map(|block| block.op.name()).collect();
    assert_eq!(kinds, ["DeltaNet", "MoE", "n-grams", "DeltaNet", "MoE", "attention", "MoE"]);
    assert_eq!((apart.first_without_ids(), apart.shape.residual_width()), (3, 256));
    assert!(apart.dense_matrices().all(|matrix| *matrix != apart.ngrams().unwrap().table));

    // The model's own list of groups ends before the head.
    let with_head = apart.with_mtp(Some(flash_next().mtp_file().temp().path())).unwrap();
    let has_indexer =
        |model: &Model, block: usize| matches!(&model.blocks[block].op, Op::Attention(a) if a.indexer.is_some());
    assert!(has_indexer(&with_head, 5) && has_indexer(&with_head, 7));
    let mut draft = flash_next().draft();
    draft.set("attention.compress_ratios", vec![0; 3]);
    assert!(!has_indexer(&open(&draft).unwrap(), 5));
}

#[test]
fn every_bad_key_of_flash_next_is_named() {
    let cases: [(&str, Value, &str); 11] = [
        ("hyper_connection.count", 1u32.into(), "count is 1, outside 2 to 16"),
        ("hyper_connection.low_rank", 40u32.into(), "low_rank is 40, not a multiple of 32"),
        ("attention.compress_ratios", vec![0, 0, 3].into(), "lists 3, not a power of two"),
        ("attention.indexer.top_k", 30u32.into(), "that divides 30"),
        ("ple.layers", vec![0, 1].into(), "lists more than one layer"),
        ("ple.layers", vec![7].into(), "is no part of a qwen4exp model"),
        ("ple.ngram_size", 5u32.into(), "ngram_size is 5, outside 2 to 4"),
        ("ple.layer_multipliers", vec![3u64, 5].into(), "lists 2 numbers, not 3"),
        ("ple.head_offsets", vec![0, 0, 0, -1].into(), "is not a list of whole numbers"),
        ("ple.head_offsets", vec![0, 0, 0, u64::MAX - 1].into(), "too few for its heads"),
        ("ple.head_vocab_sizes", vec![1, 1, 0, 1].into(), "gives a head no rows"),
    ];
    for (key, value, expected) in cases {
        let mut draft = flash_next().draft();
        draft.set(key, value);
        let found = problems(&draft);
        assert!(found[0].contains(expected), "{found:?} lacks {expected:?}");
    }
}

#[test]
fn deepseek_and_glm_have_their_kinds_of_layers() {
    let size = Size { layers: 5, attention_every: 4, leading_layers: 2, ..Size::MICRO };
    let [deepseek, glm] =
        [Spec::deepseek4(), Spec::glm5_next()].map(|spec| open(&Spec { size, ..spec }.draft()).unwrap());
    let groups = deepseek.blocks.iter().filter_map(|block| match &block.op {
        Op::Latent(attention) => Some(attention.compressors().map(|found| found.map_or(0, |found| found.shape.group))),
        _ => None,
    });
    assert_eq!(Vec::from_iter(groups), [[0, 0], [0, 0], [4, 4], [128, 0], [4, 4]]);
    assert_eq!([&deepseek, &glm].map(Model::first_without_ids), [4, 0]);
    let kinds: Vec<_> = glm.blocks[2..8].iter().map(|block| block.op.name()).collect();
    assert_eq!(kinds, ["DeltaNet", "FFN", "DeltaNet", "MoE", "latent attention", "MoE"]);
}

#[test]
fn every_bad_key_and_type_of_deepseek_and_glm_is_named() {
    let [deepseek, glm] = [Spec::deepseek4(), Spec::glm5_next()].map(|spec| Spec { size: Size::MICRO, ..spec }.draft());
    let cases: [(&Draft, &str, Value, &str); 14] = [
        (&deepseek, "hyper_connection.count", 2u32.into(), "count is 2, outside 4 to 4"),
        (&deepseek, "attention.compress_ratios", vec![4, 8].into(), "lists 8, not 0, 4 or 128"),
        (&deepseek, "attention.compress_ratios", vec![4].into(), "fewer numbers than there are layers"),
        (&deepseek, "attention.key_length", 544u32.into(), "key_length is 544, outside 1 to 512"),
        (&deepseek, "expert_gating_func", 1u32.into(), "expert_gating_func is 1, not 2 or 4"),
        (&deepseek, "expert_weights_norm", false.into(), "weights that are not normalized"),
        (&deepseek, "hash_layer_count", 2u32.into(), "blk.1.ffn_gate_tid2eid.weight is missing"),
        (&deepseek, "swiglu_clamp_exp", vec![f32::NAN; 2].into(), "swiglu_clamp_exp is not a positive number"),
        (&deepseek, "swiglu_clamp_shexp", 3f32.into(), "gives its shared expert another limit"),
        (&glm, "rope.dimension_count", 32u32.into(), "dimension_count is 32, outside 0 to 0"),
        (&glm, "attention.indexer.types", vec![true, false].into(), "layers that share an indexer"),
        (&glm, "attention.indexer.kpool_select_tail", false.into(), "without the latest tokens"),
        (&glm, "attention.indexer.kpool", 3u32.into(), "lists 3, not a power of two"),
        (&glm, "kda.gate_lower_bound", 0f32.into(), "is not a negative number"),
    ];
    for (draft, key, value, expected) in cases {
        let mut draft = draft.clone();
        draft.set(key, value);
        let found = problems(&draft);
        assert!(found[0].contains(expected), "{found:?} lacks {expected:?}");
    }
    for (name, kind, expected) in
        [("tid2eid", F32, "has type F32, not I32"), ("inp", BlockType::I32, "which is not for weights")]
    {
        let mut draft = deepseek.clone();
        draft.tensor(&format!("blk.0.ffn_gate_{name}.weight")).kind = kind;
        assert!(problems(&draft)[0].contains(expected), "{name}");
    }
}

#[test]
fn columns_of_zeros_are_no_sign_of_an_incomplete_file() {
    let size = Size { hidden: 1024, ..Size::MICRO };
    let mut draft = Spec { size, mix: redlite_synth::Mix::All(F32), ..Spec::qwen3next() }.draft();
    for tensor in draft.tensors.iter_mut().filter(|tensor| tensor.shape.len() > 1 && tensor.shape[0] == 1024) {
        tensor.data.chunks_mut(4096).for_each(|row| row[400..3600].fill(0));
    }
    open(&draft).unwrap();
}
