use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use redlite_chat::Tokenizer;
use redlite_synth::vocabulary::{END_OF_TEXT, END_OF_TURN};

use crate::metadata;

#[test]
fn merges_apply_by_rank_and_then_from_the_left() {
    let mut metadata = metadata();
    let strings = |text: &str| text.split(',').map(str::to_owned).collect::<Vec<_>>();
    metadata.insert("tokenizer.ggml.tokens", strings("a,b,c,Ġ,bc,ab,aa,abc,Ġaa"));
    metadata.insert("tokenizer.ggml.merges", strings("b c,a b,a a,a bc,Ġ aa"));
    metadata.remove("tokenizer.ggml.token_type");
    let tokenizer = Tokenizer::new(&metadata).unwrap();
    assert_eq!(tokenizer.encode("abc"), [7]);
    assert_eq!(tokenizer.encode("aab aaa"), [0, 5, 8, 0]);
    assert_eq!(tokenizer.encode(&"a".repeat(200_000)), [6; 100_000]);
}

#[test]
fn glm_takes_a_word_of_the_vocabulary_whole() {
    let mut metadata = metadata();
    metadata.insert("tokenizer.ggml.tokens", ["c", "abc", "b", "a", "ab", "cc"].map(String::from).to_vec());
    metadata.insert("tokenizer.ggml.merges", vec!["a b".to_owned()]);
    metadata.insert("tokenizer.ggml.token_type", vec![1, 1, 1, 1, 1, 3]);
    for (scheme, abc) in [("qwen2", &[4, 0][..]), ("glm4", &[1])] {
        metadata.insert("tokenizer.ggml.pre", scheme);
        let tokenizer = Tokenizer::new(&metadata).unwrap();
        assert_eq!(["abc", "abca", "cc"].map(|word| tokenizer.encode_plain(word)), [abc, &[4, 0, 3], &[0, 0]]);
    }
}

#[test]
fn any_text_survives_a_round_trip() {
    let (tokenizer, mut random) = (Tokenizer::new(&metadata()).unwrap(), StdRng::seed_from_u64(2));
    let common: Vec<_> = "ab c'1\n\r\t\u{a0}é漢🦀<|>\0".chars().collect();
    for _ in 0..300 {
        let letter =
            |_| if random.random_bool(0.2) { random.random() } else { common[random.random_range(0..common.len())] };
        let text: String = (0..40).map(letter).collect();
        assert_eq!(tokenizer.decode(&tokenizer.encode(&text)), text);
    }
}

#[test]
fn special_tokens_are_recognised_only_when_asked() {
    let mut metadata = metadata();
    metadata.insert("tokenizer.ggml.add_bos_token", true);
    let tokenizer = Tokenizer::new(&metadata).unwrap();
    assert_eq!(tokenizer.encode("1<|im_end|>2"), [49, END_OF_TURN, 50]);
    assert!(!tokenizer.encode_plain("<|im_end|>").contains(&END_OF_TURN));
    assert_eq!(tokenizer.encode_document("1"), [END_OF_TEXT, 49]);
    assert_eq!(tokenizer.encode_document("<|endoftext|>1"), [END_OF_TEXT, 49]);
    assert_eq!(tokenizer.end_tokens(), [END_OF_TEXT, END_OF_TURN]);
    assert_eq!([tokenizer.text(END_OF_TURN), tokenizer.text(u32::MAX)], [b""; 2]);
}

#[test]
fn an_unusable_vocabulary_is_named() {
    let cases = [
        ("model", "llama".into(), "\"llama\""),
        ("pre", "tekken".into(), "\"tekken\""),
        ("merges", vec!["a é漢".to_owned()].into(), "a é漢"),
    ];
    for (key, value, named) in cases {
        let mut metadata = metadata();
        metadata.insert(format!("tokenizer.ggml.{key}"), redlite_gguf::Value::clone(&value));
        let message = Tokenizer::new(&metadata).err().unwrap().to_string();
        assert!(message.contains(named), "{message}");
    }
}

#[test]
fn code_completion_ends_where_a_file_does() {
    let mut metadata = metadata();
    let tokens = ["a", "<|file_sep|>", "<|fim_pad|>", "<|repo_name|>", "<reponame>", "<|fim_middle|>", "<gap>"];
    metadata.insert("tokenizer.ggml.tokens", tokens.map(String::from).to_vec());
    metadata.insert("tokenizer.ggml.token_type", vec![1, 3, 4, 1, 3, 3, 3]);
    metadata.insert("tokenizer.ggml.merges", Vec::<String>::new());
    metadata.insert("tokenizer.ggml.fim_sep_token_id", 6u32);
    assert_eq!(Tokenizer::new(&metadata).unwrap().end_tokens(), [1, 2, 3, 4, 6]);
}
