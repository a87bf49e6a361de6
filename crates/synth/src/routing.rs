//! Makes random tokens route as a text does in a trained model.
//!
//! Plain random weights pick unrelated experts for each token, while a trained model keeps returning to the same ones.
//! So the residual stream is cut into lanes. The first is the same for every token. The second is a moving average of
//! recent tokens, which only layer 0 writes. The others are ordinary, and each router weighs the three kinds.

use std::sync::Arc;

use crate::deepseek::LOWER_BOUND;
use crate::rows::LANE;
use crate::{Architecture, Rows, Size, Spec, Tensor};

const FIXED: usize = 0;
const DRIFTING: usize = 1;
const FIRST_ORDINARY: usize = 2;
const FEWEST_LANES: usize = 4;

/// By which biases are scaled down.
const FAINT: f32 = 0.02;
/// The range of the logarithms of the rates at which the heads of layer 0 forget, for each token.
const LOG_RATES: [f32; 2] = [-7.0, 1.0];
/// What a mixer or an FFN adds to the ordinary lanes, as a share of their spread.
const BRANCH: f32 = 0.45;
/// By which that spread grows in each layer.
const GROWTH: f32 = 1.05;
/// The score that a query of layer 0 gives to its own key, where attention makes the average.
const OWN_SCORE: f32 = 15.0;
/// Where latent attention makes it, no query has a score, and a sink this high turns the window's mean into a sum.
const SINK: f32 = 7.0;

/// A router's weights for the fixed lane, the drifting one and all the ordinary ones.
fn router_parts(architecture: Architecture) -> [f32; 3] {
    match architecture {
        // Fitted to the published hits of an LRU cache: 27% in 3.4% of the experts.
        Architecture::GptOss => [0.78, 0.44, 0.48],
        // Likewise, over 36 layers: 67% in an eighth, and 81% in a quarter. The first few alone hit less.
        Architecture::Qwen4Exp => [0.38, 0.58, 0.76],
        // DeepSeek V4.1 Flash hits 59, 72, 86 and 95% in 7, 13, 26 and 52% of its experts. A narrow twin of 24 layers
        // hits 55, 75, 89 and 95%, in those that do not choose by id.
        Architecture::DeepSeek4 => [0.35, 0.7, 0.6],
        // GLM-5.2 hits 24, 51 and 60% in 5, 12 and 18%. Such a twin hits 24, 49 and 60%.
        Architecture::Glm5Next => [0.35, 0.7, 0.72],
        // Fitted to what is published of Qwen3-Next-80B: those, and the distinct experts after so many tokens.
        _ => [0.78, 0.44, 0.62],
    }
}

/// Changes the tensors of a layer, or those outside the layers.
pub(crate) fn calibrate(spec: &Spec, layer: Option<usize>, tensors: &mut [Tensor<Rows>]) {
    let Size { hidden, key_heads, value_heads, state_dim, .. } = spec.size;
    let lanes = hidden / LANE;
    if !spec.calibrated || spec.architecture.is_dense() || lanes < FEWEST_LANES {
        return;
    }
    let spread = GROWTH.powi(layer.unwrap_or(0) as i32);
    let ordinary = |lane: usize| f32::from(lane >= FIRST_ORDINARY);
    // The drifting lane is still empty in layer 0, so this gives outputs of the usual size.
    let fixed = move |lane: usize| f32::from(lane == FIXED) * ((lanes - 1) as f32).sqrt();
    let written = move |row: usize| row % hidden / LANE;
    let of_qkv = move |part: usize, lane: usize| match part {
        0 => 0.1 * fixed(lane),
        1 => 0.1 * ordinary(lane),
        _ => 4.0 * ordinary(lane),
    };
    let is_kda = spec.architecture == Architecture::Glm5Next;
    for tensor in tensors.iter_mut() {
        let (role, rows) = (role(&tensor.name), &mut tensor.data[0]);
        match (layer, role) {
            (None, "token_embd") => {
                rows.gain = Arc::new(|_, lane| f32::from(lane != DRIFTING));
                rows.same_first_lane = true;
            }
            // With a query and a gate that never change, a DeltaNet head gives a decaying sum of its values, each times
            // a random factor from its key. SiLU would give keys a mean, unless they are small.
            (Some(0), "attn_qkv") => {
                rows.gain = Arc::new(move |row, lane| of_qkv(row / (key_heads * state_dim), lane));
            }
            (Some(0), "attn_q" | "attn_k" | "attn_v") if is_kda => {
                let part = ["attn_q", "attn_k", "attn_v"].iter().position(|&part| part == role).unwrap_or(0);
                rows.gain = Arc::new(move |_, lane| of_qkv(part, lane));
            }
            (Some(0), "attn_gate" | "attn_q" | "ssm_g_a") => rows.gain = Arc::new(move |_, lane| fixed(lane)),
            // The rates are not left to chance, or each seed and each mix of types would route in its own way.
            (Some(0), "ssm_ba" | "ssm_beta" | "ssm_alpha" | "ssm_a" | "ssm_f_a" | "attn_q_b") => rows.spread = 0.0,
            (Some(0), "ssm_dt.bias") => {
                let (heads, offset) = if is_kda { (spec.size.heads, (-LOWER_BOUND).ln()) } else { (value_heads, 0.0) };
                let head = Rows { row_len: rows.row_len / heads, spread: 0.0, ..rows.clone() };
                let [slowest, fastest] = LOG_RATES;
                let rate = |index: usize| slowest + (fastest - slowest) * (index as f32 + 0.5) / heads as f32;
                tensor.data = (0..heads).map(|index| Rows { mean: rate(index) - offset, ..head.clone() }).collect();
            }
            (Some(0), "attn_sinks") if spec.architecture.is_latent() => (rows.mean, rows.spread) = (SINK, 0.0),
            (Some(0), "attn_v" | "attn_kv") => rows.gain = Arc::new(move |_, lane| ordinary(lane)),
            (Some(0), "ssm_out" | "attn_output" | "attn_output_b") => {
                let gain = match role {
                    "attn_output_b" => SINK.exp() / (spec.size.window as f32).sqrt(),
                    "attn_output" if !is_kda => 8.0,
                    _ => 2.0,
                };
                rows.gain = Arc::new(move |row, _| gain * f32::from(written(row) == DRIFTING));
            }
            (
                _,
                "ssm_out" | "attn_output" | "attn_output_b" | "ffn_down" | "ffn_down_exps" | "ffn_down_shexp"
                | "ple_value",
            ) => {
                rows.gain = Arc::new(move |row, _| BRANCH * spread * ordinary(written(row)));
            }
            // Gates that differed much from token to token would blur the lanes.
            (_, "hc_attn_up" | "hc_ffn_up" | "hc_attn_fn" | "hc_ffn_fn" | "hc_attn_base" | "hc_ffn_base") => {
                rows.spread *= 0.1
            }
            (_, "ple_conv1d") => rows.spread *= BRANCH,
            // A bias is the same for every token, which is what the fixed lane stands for.
            (_, "attn_q.bias" | "attn_k.bias" | "attn_v.bias" | "ffn_gate_inp.bias") => rows.spread *= FAINT,
            (_, "attn_output.bias" | "ffn_down_exps.bias" | "exp_probs_b.bias") => rows.spread *= FAINT,
            (_, "ffn_gate_inp") => {
                let mut parts = router_parts(spec.architecture).map(|part| part * (lanes as f32).sqrt() * spread);
                parts[FIRST_ORDINARY] /= ((lanes - FIRST_ORDINARY) as f32).sqrt() * spread;
                rows.gain = Arc::new(move |_, lane| parts[lane.min(FIRST_ORDINARY)]);
                rows.from_bf16 = true;
            }
            _ => {}
        }
    }
    if layer == Some(0) && !spec.architecture.is_hybrid() && !spec.architecture.is_latent() {
        attend_to_recent_tokens(spec, tensors);
    }
}

/// Gives every query and key the same weights. Only RoPE then tells them apart, so a score falls with the distance.
fn attend_to_recent_tokens(spec: &Spec, tensors: &mut [Tensor<Rows>]) {
    let head_dim = spec.size.head_dim;
    let gain = (OWN_SCORE / (spec.attention_scale() * head_dim as f32)).sqrt();
    let query = tensors.iter().find(|tensor| role(&tensor.name) == "attn_q").expect("the layer has attention");
    let mut head = Rows { range: 0..head_dim, ..query.data[0].clone() };
    if !spec.architecture.norms_heads() {
        // It has no norms of queries and keys to carry the gain.
        head.spread *= gain;
    }
    for tensor in tensors {
        match role(&tensor.name) {
            "attn_q" | "attn_k" => {
                (tensor.kind, tensor.data) = (head.kind, vec![head.clone(); tensor.shape[1] / head_dim])
            }
            "attn_q_norm" | "attn_k_norm" => tensor.data[0].mean = gain,
            _ => {}
        }
    }
}

/// A tensor's name without its layer and `.weight`.
fn role(name: &str) -> &str {
    let name = name.trim_end_matches(".weight");
    name.splitn(3, '.').last().unwrap_or(name)
}
