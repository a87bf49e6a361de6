//! Pictures in `run`, `chat` and the library.

use std::fs;

use redlite::{Conversation, Llm, Message, Picture, Role};
use redlite_chat::scripted::noise;
use redlite_synth::{Architecture, PICTURE_TOKENS, TowerSpec};

use crate::*;

const SMALL: [&str; 2] = ["--image-max-tokens", "6"];

/// A model with its tower and two pictures beside it.
fn seeing() -> (TempModel, [String; 3]) {
    let mut draft =
        Spec { architecture: Architecture::Qwen35Moe, size: Size { vocab: 512, ..Size::MICRO }, ..micro() }.draft();
    redlite_synth::vocabulary::put_specials(&mut draft.metadata, &PICTURE_TOKENS);
    let model = draft.temp();
    let files = ["mmproj-F16.gguf", "my first.PNG", "second.jpg"].map(|name| model.folder().join(name));
    TowerSpec::tiny(Size::MICRO.hidden).draft().write(&files[0]).unwrap();
    (1..).zip(&files[1..]).for_each(|(seed, file)| fs::write(file, noise(90, 60, seed)).unwrap());
    (model, files.map(|file| utf8(&file).to_owned()))
}

#[test]
fn run_finds_the_tower_and_chat_answers_alike() {
    let (model, [tower, first, second]) = seeing();
    let ask = |args: &[&str]| greedy(model.path(), &[&SMALL, args].concat(), "What?");
    let [none, one, other, both] =
        [&[][..], &["--image", &first], &["--image", &second], &["--image", &first, "--image", &second]].map(ask);
    let lengths = [&one, &other, &both]
        .map(|answer| answer["prompt_tokens"].as_u64().unwrap() - none["prompt_tokens"].as_u64().unwrap());
    assert!(lengths == [8, 8, 16] && one["tokens"] != other["tokens"], "{lengths:?}");

    let moved = model.folder().join("eyes.bin");
    let args = [&SMALL[..], &["--exact", "--temperature", "0", "--max-tokens", "24"]].concat();
    let said = on(model.path(), "chat", &args, format!("/image '{first}'\nWhat?\n")).ok().out;
    assert_eq!(said.trim_end_matches('\n'), one["text"].as_str().unwrap().trim_end_matches('\n'));
    fs::rename(tower, &moved).unwrap();
    assert_eq!(ask(&["--image", &first, "-mm", utf8(&moved)])["tokens"], one["tokens"]);
}

#[test]
fn what_keeps_a_picture_from_being_seen_is_named() {
    let (model, [tower, first, second]) = seeing();
    let run = |model: &TempModel, args: &[&str]| on(model.path(), "run", &[&["?", "--image"], args].concat(), "");
    run(&model, &[&tower]).refused(&["mmproj-F16.gguf", "PNG, JPEG, WebP or GIF"]);
    run(&model, &[&first, "--no-mmproj"]).refused(&["--no-mmproj"]);
    run(&model, &[&first, "--mmproj", utf8(model.path())]).refused(&["not a vision tower"]);
    run(&model, &[&first, "--image-min-tokens", "9", SMALL[0], SMALL[1]]).refused(&["--image-min-tokens"]);
    run(&micro().temp(), &[&first]).refused(&["qwen3next", "only text"]);
    fs::write(&second, &noise(90, 60, 1)[..999]).unwrap();
    run(&model, &[&second]).refused(&["second.jpg", "damaged"]);
    // A tower that is only found keeps no text from being answered.
    fs::write(&tower, "torn").unwrap();
    assert!(on(model.path(), "chat", &["--max-tokens", "1"], "Hello\n").ok().log.contains("mmproj-F16.gguf"));
    fs::remove_file(tower).unwrap();
    run(&model, &[&first]).refused(&["--mmproj", "redlite pull"]);
}

#[test]
fn a_saved_conversation_keeps_its_pictures() {
    let (model, [_, first, _]) = seeing();
    let file = model.folder().join("chat.json");
    let chat = |lines: &str| {
        let args = [&SMALL[..], &["--exact", "--temperature", "0", "--max-tokens", "8"]].concat();
        on(model.path(), "chat", &args, format!("{lines}\n/save {}\n", utf8(&file))).ok();
        serde_json::from_slice::<Value>(&fs::read(&file).unwrap()).unwrap()
    };
    let (unbroken, load) = (chat(&format!("/image {first}\nOne\nTwo")), format!("/load {}", utf8(&file)));
    chat(&format!("/image {first}\nOne"));
    fs::remove_file(first).unwrap();
    assert_eq!(chat(&format!("{load}\nTwo")), unbroken);
    assert_eq!([&unbroken["version"], &chat("Plain")["version"]], [2, 1]);

    let stored = include_str!("../stored/conversation-2.json");
    fs::write(&file, stored).unwrap();
    assert_eq!(chat(&load), serde_json::from_str::<Value>(stored).unwrap());
}

#[test]
fn the_library_finds_the_tower_and_reads_a_picture_once() {
    let (model, [_, first, _]) = seeing();
    let (llm, picture) = (Llm::open(model.path()).unwrap(), Picture::new(fs::read(first).unwrap()).unwrap());
    for question in ["What is this?", "And its colour?"] {
        let mut request =
            llm.request(Conversation::new(vec![Message::new(Role::User, question).with_pictures([picture.clone()])]));
        request.max_tokens = 1;
        assert!(llm.submit(&request).unwrap().wait().unwrap().outcome.summary.prompt_tokens > 64);
    }
    assert_eq!(llm.chat().engine().stats().pictures_read, 1);
}
