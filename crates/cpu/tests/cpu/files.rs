//! The ways in which people's files store DeepSeek V4 Flash and GLM-5.3-Flash.

use redlite_gguf::{BlockType, Metadata};
use redlite_oracle::Oracle;
use redlite_synth::{Draft, Mtp, Random, Size, Spec, Tensor};

use crate::*;

fn micro(spec: Spec) -> Spec {
    Spec { size: Size { layers: 3, ..Size::MICRO }, ..spec }
}

/// Of a file, which must be the oracle's too.
fn exact_logits(draft: &Draft) -> Rows {
    let model = harness::open(draft).unwrap();
    let tokens = Random::new(1).tokens(45, model.shape.vocab);
    let found = logits(&mut *load(fastest(), &model, &options(true)), &model, &tokens, 20);
    let truth = Oracle::new(&model).logits(&tokens).unwrap();
    assert!(found.iter().zip(truth).all(|(found, truth)| error(found, &truth) < 2e-5));
    found
}

/// A key that is given no name is left out.
fn rename_keys(draft: &mut Draft, rename: impl Fn(&str) -> Option<String>) {
    let mut renamed = Metadata::default();
    for (key, value) in draft.metadata.iter() {
        rename(key).map(|key| renamed.insert(key, value.clone()));
    }
    draft.metadata = renamed;
}

#[test]
fn unsloth_s_older_name_is_the_same_model() {
    let mut draft = micro(Spec::glm5_next()).draft();
    let truth = exact_logits(&draft);
    rename_keys(&mut draft, |key| Some(key.replace("glm5-next", "glm5next")));
    draft.metadata.insert("general.architecture", "glm5next");
    assert!(exact_logits(&draft) == truth);
}

#[test]
fn ds4_s_layout_is_the_same_model() {
    let mut spec = micro(Spec::glm5_next());
    spec.layout.mtp = Mtp::Stored;
    let mut draft = spec.draft();
    let truth = exact_logits(&draft);
    rename_keys(&mut draft, |key| {
        let Some(key) = key.strip_prefix("glm5-next.") else { return Some(key.to_owned()) };
        let theirs = match key {
            "attention.key_length_mla" | "attention.value_length_mla" => key.trim_end_matches("_mla"),
            "attention.indexer.kpool" => "attention.indexer.pool_size",
            "rope.dimension_count" => "attention.rope_dimension_count",
            "ssm.conv_kernel" => "linear_attention.conv_kernel",
            "kda.head_dim" => "linear_attention.head_dimension",
            "kda.gate_lower_bound" => "linear_attention.gate_lower_bound",
            "attention.key_length" | "attention.value_length" | "attention.head_count_kv" => return None,
            "attention.layer_norm_epsilon" | "expert_gating_func" | "swiglu_clamp_exp" | "swiglu_clamp_shexp" => {
                return None;
            }
            _ => key,
        };
        Some(format!("glm5-next.{theirs}"))
    });
    draft.set("swiglu_limit", spec.size.swiglu_limit as f32);
    for tensor in &mut draft.tensors {
        tensor.name = tensor.name.replace("indexer_compressor_", "indexer.pool_");
        // These layers are KDA.
        let Some((layer @ ("blk.0" | "blk.2"), role)) = tensor.name.split_at_checked(5) else { continue };
        let theirs = match role[1..].trim_end_matches(".weight") {
            "ssm_a" => {
                let rates = tensor.data.as_chunks_mut().0.iter_mut();
                rates.for_each(|rate| *rate = (-f32::from_le_bytes(*rate)).ln().to_le_bytes());
                "a_log".to_owned()
            }
            "ssm_dt.bias" => "dt_bias".into(),
            "ssm_norm" => "o_norm".into(),
            role if role.starts_with("ssm_conv1d_") => format!("{}_conv", &role[11..]),
            role @ ("attn_q" | "attn_k" | "attn_v" | "attn_output") => role[5..].into(),
            role if role.starts_with("ssm_") => role[4..].into(),
            _ => continue,
        };
        tensor.name = format!("{layer}.kda_{theirs}.weight");
    }
    assert!(!draft.tensors.iter().any(|tensor| tensor.name.contains("ssm_")));
    assert!(exact_logits(&draft).iter().zip(&truth).all(|(found, truth)| error(found, truth) < 1e-5));
    assert!(harness::open(&draft).unwrap().with_mtp(None).is_ok());
}

#[test]
fn ds4_s_file_of_a_head_is_the_same_head() {
    let spec = micro(Spec::deepseek4());
    let (usual, mut theirs) = (spec.mtp_file(), spec.mtp_file());
    theirs.metadata = Metadata::default();
    let join = theirs.remove("blk.3.nextn.eh_proj.weight").unwrap();
    theirs.tensors.retain(|tensor| tensor.name.starts_with("blk.") || tensor.name.starts_with("output_hc"));
    for tensor in &mut theirs.tensors {
        let role =
            tensor.name.trim_start_matches("blk.3.").trim_start_matches("nextn.").trim_start_matches("shared_head_");
        tensor.name = format!("mtp.0.{}", role.replace("output_hc", "hc_head"));
    }
    for (half, name) in ["mtp.0.e_proj.weight", "mtp.0.h_proj.weight"].into_iter().enumerate() {
        let data = join.data.chunks(join.kind.bytes_for(64)).skip(half).step_by(2).flatten().copied().collect();
        theirs.tensors.push(Tensor { name: name.into(), kind: join.kind, shape: vec![64, 64], data });
    }
    let with_head = |head: &Draft| harness::open(&spec.draft()).unwrap().with_mtp(Some(head.temp().path()));
    let (tokens, previous) = ([5, 6, 7], Random::new(1).floats(3 * 4 * 64, 1.0));
    let [truth, found] = [&usual, &theirs].map(|head| {
        let model = with_head(head).unwrap();
        let backend = &mut *load(fastest(), &model, &options(false));
        let conversation = Conversation::new(backend, 3).unwrap();
        let drafts = harness::mtp_step(backend, &model, &[conversation.span(&tokens)], &previous).unwrap();
        (drafts, Oracle::new(&model).mtp_logits(&tokens, 3).unwrap())
    });
    assert!(found == truth);
    theirs.remove("mtp.0.h_proj.weight");
    assert!(with_head(&theirs).is_err_and(|error| error.to_string().contains("has shape [64, 64], not [128, 64]")));
}

#[test]
fn a_declared_head_that_is_not_there_takes_no_layer() {
    let mut draft = micro(Spec::deepseek4()).draft();
    let truth = exact_logits(&draft);
    draft.set("nextn_predict_layers", 1u32);
    draft.metadata.remove("deepseek4.swiglu_clamp_shexp");
    draft.metadata.remove("deepseek4.expert_gating_func");
    assert!(exact_logits(&draft) == truth);
    assert!(matches!(harness::open(&draft).unwrap().with_mtp(None), Err(redlite_model::Error::NoMtp { .. })));
}

#[test]
fn a_table_may_list_an_expert_twice_but_none_that_there_is_not() {
    let mut draft = micro(Spec::deepseek4()).draft();
    let table = draft.tensor("blk.0.ffn_gate_tid2eid.weight");
    assert_eq!(table.kind, BlockType::I32);
    table.data.as_chunks_mut().0.fill(3i32.to_le_bytes());
    exact_logits(&draft);
    for expert in [-1i32, 8] {
        draft.tensor("blk.0.ffn_gate_tid2eid.weight").data[40..44].copy_from_slice(&expert.to_le_bytes());
        let refusal = redlite_cpu::load(&harness::open(&draft).unwrap(), &options(true), &|_, _| ()).err().unwrap();
        assert!(refusal.to_string().contains(&format!("tid2eid.weight lists expert {expert}, of 8")), "{refusal}");
    }
}

#[test]
fn experts_that_ids_decide_are_read_from_the_first_block_on() {
    let spec = Spec { size: Size { layers: 4, leading_layers: 3, experts: 64, ..Size::MICRO }, ..Spec::deepseek4() };
    let model = harness::open(&spec.draft()).unwrap();
    let backend = &mut *load(fastest(), &model, &options(false));
    let conversation = Conversation::new(backend, 1).unwrap();
    harness::begin(backend, &[conversation.span(&[7])]).unwrap();
    backend.run(0..1).unwrap();
    backend.read_hidden().unwrap();
    let listed = model.moes().enumerate().filter_map(|(number, moe)| {
        let experts = moe.router.table()?.read(&model.file, &moe.router, 7..8).unwrap();
        Some(experts.into_iter().map(move |expert| number * 64 + expert as usize))
    });
    let mut listed: Vec<_> = listed.flatten().collect();
    listed.sort_unstable();
    let cached = backend.cached_experts().unwrap();
    assert_eq!((listed.len(), Vec::from_iter((0..cached.len()).filter(|&expert| cached[expert]))), (6, listed));
}
