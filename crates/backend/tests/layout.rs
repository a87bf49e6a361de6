//! Where each block's numbers lie in a state and in a page. Saved state depends on it.

use redlite_backend::BlockState::{History, Indexed, Kv, Latent, None, Recurrent, Window};
use redlite_backend::{KvType, StateLayout};
use redlite_model::Model;
use redlite_synth::{Mtp, PerLayer, Size, Spec, TensorLayout};

/// Three inputs of four heads of 32, and two matrices of 32 × 32.
const STATE: usize = 3 * 4 * 32 + 2 * 32 * 32;
/// The keys and values of 64 tokens, for one head of 32.
const HEAD: usize = 2 * 64 * 32;

fn open(spec: &Spec) -> Model {
    Model::open(spec.temp().path()).unwrap()
}

#[test]
fn blocks_follow_each_other_and_the_mtp_head_comes_last() {
    let (size, layout) =
        (Size { layers: 3, ..Size::MICRO }, TensorLayout { mtp: Mtp::Stored, ..TensorLayout::default() });
    let model = open(&Spec { size, layout, ..Spec::qwen3next() });
    let trunk = [Recurrent(0..STATE), None, Kv(0..HEAD), None, Recurrent(STATE..2 * STATE), None];
    assert_eq!(StateLayout::new(&model, KvType::F16).blocks, trunk);

    let layout = StateLayout::new(&model.with_mtp(Option::None).unwrap(), KvType::F16);
    assert_eq!(layout.blocks, [&trunk[..], &[Kv(HEAD..2 * HEAD), None]].concat());
    assert_eq!([4, 5, 6].map(|block| layout.numbers(block)), [STATE..2 * STATE, 0..0, HEAD..2 * HEAD]);
    assert_eq!((layout.state_len(), layout.state_bytes(), layout.page_len()), (2 * STATE, 8 * STATE, 2 * HEAD));
}

#[test]
fn a_window_is_a_ring_in_the_state_and_takes_nothing_of_a_page() {
    let model = open(&Spec { size: Size { layers: 3, window: 128, ..Size::MICRO }, ..Spec::gpt_oss() });
    let layout = StateLayout::new(&model, KvType::F16);
    assert_eq!(layout.blocks, [Window(0..3 * HEAD), None, Kv(0..HEAD), None, Window(3 * HEAD..6 * HEAD), None]);
    assert_eq!((layout.state_len(), layout.page_len()), (6 * HEAD, HEAD));
}

#[test]
fn an_indexer_s_keys_follow_attention_s_and_a_table_keeps_nine_tokens() {
    let model = open(&Spec { size: Size::MICRO, ..Spec::qwen4exp() });
    let (history, page) = (9 * 4 * 64, HEAD + (64 + 16) * 64);
    let expected = [History(0..history), Recurrent(history..history + STATE), None, Indexed(0..page), None];
    assert_eq!(StateLayout::new(&model, KvType::F16).blocks, expected);
}

#[test]
fn latent_attention_keeps_rings_in_the_state_but_an_mtp_head_keeps_none() {
    let spec = Spec { size: Size::MICRO, ..Spec::deepseek4() };
    let model = open(&spec).with_mtp(Some(spec.mtp_file().temp().path())).unwrap();
    // A window, and the values and gates of the tokens that each compressor pools.
    let (fine, coarse) = (24 * 64 + 2 * 8 * 4 * 64, 24 * 64 + 128 * 2 * 64);
    let (rows, end) = (2 * 16 * 64, fine + coarse);
    let expected = [(0..fine, 0..rows), (fine..end, rows..rows + 64), (end..end, rows + 64..rows + 65 * 64)];
    let expected = expected.map(|(state, page)| [Latent { state, page }, None]).concat();
    assert_eq!(StateLayout::new(&model, KvType::F16).blocks, expected);
}

#[test]
fn a_page_has_each_block_s_own_heads_in_its_type() {
    let per_layer = PerLayer { kv_heads: vec![1, 2], ..PerLayer::default() };
    let model = open(&Spec { size: Size::MICRO, per_layer, ..Spec::qwen3() });
    for (kv, bytes_of_32) in [(KvType::F32, 128), (KvType::F16, 64), (KvType::Q8, 34)] {
        let layout = StateLayout::new(&model, kv);
        assert_eq!(layout.blocks, [Kv(0..HEAD), None, Kv(HEAD..3 * HEAD), None]);
        assert_eq!((layout.page_bytes(), layout.state_bytes()), (3 * HEAD / 32 * bytes_of_32, 0));
    }
}
