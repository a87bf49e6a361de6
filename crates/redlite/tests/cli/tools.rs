//! `tokenize`, `logits`, `bench`, `plan` and the help.

use std::fs;

use crate::*;

fn logits(model: &TempModel, ids: &str, args: &[&str]) -> Vec<f32> {
    let (input, out) = (model.folder().join("ids"), model.folder().join("out"));
    fs::write(&input, ids).unwrap();
    on(model.path(), "logits", &[&["--ids", utf8(&input), "--out", utf8(&out)], args].concat(), "").ok();
    fs::read(out).unwrap().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
}

#[test]
fn tokenize_logits_and_run_agree() {
    for model in both_architectures() {
        let tokenize = |text: &str| redlite(&["tokenize", utf8(model.path())], text).ok().out;
        assert_eq!(tokenize(""), "\n");
        let text = "0123456789".repeat(10);
        let ids = tokenize(&text);
        let [whole, stepped] = [&["--exact"][..], &["--exact", "--chunk", "1"]].map(|args| logits(&model, &ids, args));
        assert_eq!((whole.len(), stepped.len()), (100 * Size::MICRO.vocab, whole.len()));
        assert!(whole.iter().zip(&stepped).all(|(a, b)| (a - b).abs() < 1e-3));
        let best = redlite_backend::sampling::best(&whole[99 * Size::MICRO.vocab..], 1)[0].0;
        assert_eq!(greedy(model.path(), &["--raw", &text], "")["tokens"][0], best);
    }
}

#[test]
fn the_size_of_the_cache_changes_no_bit() {
    let model = Spec { size: Size { experts: 32, ..Size::TINY }, ..Spec::qwen3next() }.temp();
    let ids: String = (0..150).map(|id| format!("{}\r\n", id * 3)).collect();
    for chunk in ["1", "7", "150"] {
        let args = ["--backend", "cpu", "--chunk", chunk];
        assert!(logits(&model, &ids, &args) == logits(&model, &ids, &[&args[..], &["--cache-mib", "1"]].concat()));
    }
}

#[test]
fn bench_counts_each_decoded_tokens_experts() {
    let model = Spec { size: Size { experts: 32, ..Size::TINY }, ..Spec::qwen3next() }.temp();
    let bench = |args: &[&str]| {
        on(
            model.path(),
            "bench",
            &[&["--backend", "cpu", "--generate", "8", "--repeat", "2", "--json"], args].concat(),
            "",
        )
        .json()
    };
    let wanted = (Size::TINY.layers * Size::TINY.top_k) as f64;
    let resident = bench(&["--prompt", "16", "--depth", "70"]);
    for key in ["load_seconds", "prefill_tokens_per_second", "decode_tokens_per_second", "peak_memory_bytes"] {
        assert!(resident[key].as_f64().unwrap() > 0.0, "{key}");
    }
    assert_eq!((&resident["backend"], &resident["peak_vram_bytes"]), (&"cpu".into(), &0.into()));
    assert_eq!((&resident["expert_hits_per_token"], &resident["bytes_read_per_token"]), (&wanted.into(), &0.0.into()));

    let streaming = bench(&["--prompt", "0", "--cache-mib", "1"]);
    assert!(streaming["prefill_tokens_per_second"].is_null());
    for key in ["expert_misses_per_token", "expert_evictions_per_token", "bytes_read_per_token"] {
        assert!(streaming[key].as_f64().unwrap() > 0.0, "{key}");
    }
    // Streams side by side share some of their experts.
    let together = bench(&["--prompt", "16", "--parallel", "8", "--depth", "70"]);
    assert!(together["expert_hits_per_token"].as_f64().unwrap() < wanted);
}

#[test]
fn bench_forces_a_share_of_the_head_s_drafts_to_be_right() {
    let mut spec = Spec { size: Size::MICRO, ..Spec::qwen3next() };
    let bench = |spec: &Spec, percent| {
        let args = ["--backend", "cpu", "--prompt", "0", "--repeat", "1", "--json", "--right-drafts", percent];
        on(spec.temp().path(), "bench", &args, "")
    };
    bench(&spec, "75").refused(&["MTP"]);
    spec.layout.mtp = redlite_synth::Mtp::Stored;
    let [none, all] = ["0", "100"].map(|percent| bench(&spec, percent).json());
    let of = |run: &serde_json::Value, what: &str| run[format!("{what}_per_token")].as_f64().unwrap();
    assert_eq!(of(&none, "accepted"), 0.0);
    // Timings decide how much is drafted. Only the last token of all is not forced.
    assert!(of(&all, "drafted") > 0.0 && of(&all, "drafted") - of(&all, "accepted") <= 1.0 / 128.0);
}

#[test]
fn plan_keeps_to_the_budget_and_measures() {
    let model = Spec { size: Size { layers: 12, ..Size::MICRO }, ..Spec::qwen3next() }.temp();
    let plan =
        on(model.path(), "plan", &["--backend", "cpu", "--memory", "200M", "--context", "700", "--json"], "").json();
    assert_eq!((&plan["memory"]["budget_bytes"], &plan["context"]), (&(200 << 20).into(), &700.into()));
    assert!(plan["memory"]["expert_slots"] == 96 && plan["decode_tokens_per_second"].as_f64().unwrap() > 0.0);
    assert!(on(model.path(), "plan", &["--no-measure"], "").ok().out.contains("all 96 experts"));
}

#[test]
fn help_has_examples_and_completions_have_options() {
    for name in ["run", "chat", "bench", "plan", "tokenize", "logits", "completions"] {
        assert!(
            redlite(&[name, "--help"], "")
                .ok()
                .out
                .split_once("Example")
                .unwrap()
                .1
                .contains(&format!("redlite {name}"))
        );
    }
    for shell in ["bash", "zsh", "fish"] {
        assert!(redlite(&["completions", shell], "").ok().out.contains("cache-mib"));
    }
}
