//! A server on a free port, and just enough of an HTTP client.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use redlite_chat::scripted::{Pieces, saying};
use redlite_chat::{Chat, Defaults, Language};
use redlite_engine::Scheduling;
use redlite_engine::scripted::Scripted;
use redlite_server::{MOST_UNREAD, Model, Server, Settings};
use redlite_synth::vocabulary::{END_OF_TURN, TEMPLATE, put_specials};
use redlite_synth::{PICTURE_TOKENS, Size, Spec};
use serde_json::{Value, json};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const MESSAGES: &str = "/v1/messages";
pub const RESPONSES: &str = "/v1/responses";
pub const VOCAB: usize = 512;
/// In front of a template, it makes the dialect XML.
pub const XML: &str = "{# <function= #}";
/// Only a test that has failed waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn language(sign: &str) -> Language {
    let mut metadata = Spec { size: Size { vocab: VOCAB, ..Size::MICRO }, ..Spec::qwen3next() }.draft().metadata;
    metadata.insert("tokenizer.chat_template", format!("{sign}{TEMPLATE}"));
    put_specials(&mut metadata, &[PICTURE_TOKENS, ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]].concat());
    Language::new(&metadata).unwrap()
}

/// A model whose answer is eight digits that depend on every token before them.
pub fn digest() -> Scripted {
    Scripted::new(VOCAB, |history| {
        let done = history.iter().rev().take_while(|token| (48..58).contains(*token)).count() >= 8;
        let hash = history.iter().fold(0u32, |hash, token| (hash ^ token).wrapping_mul(0x9E37_79B1).rotate_left(7));
        if done { END_OF_TURN } else { 48 + hash % 10 }
    })
}

/// A model that says `x` for ever.
pub fn endless() -> Scripted {
    Scripted::new(VOCAB, |_| b'x'.into())
}

pub fn settings() -> Settings {
    Settings { address: "127.0.0.1:0".parse().unwrap(), ..Settings::default() }
}

/// Each API, streamed and not.
pub fn each_way() -> impl Iterator<Item = (&'static str, bool)> {
    [CHAT, COMPLETIONS, MESSAGES, RESPONSES].into_iter().flat_map(|path| [(path, true), (path, false)])
}

/// The least body of an API.
pub fn asking(path: &str, text: &str) -> Value {
    match path {
        COMPLETIONS => json!({"prompt": text}),
        RESPONSES => json!({"input": text}),
        _ => json!({"messages": [user(text)]}),
    }
}

pub fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

pub fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub struct Reply {
    pub status: u16,
    /// In small letters.
    pub head: String,
    pub body: String,
}

impl Reply {
    pub fn read(mut connection: impl Read) -> Self {
        let mut text = String::new();
        connection.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.to_owned() }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{}", self.body))
    }

    pub fn events(&self) -> Vec<Value> {
        let data = self.body.lines().filter_map(|line| line.strip_prefix("data: ")).filter(|data| *data != "[DONE]");
        data.map(|data| serde_json::from_str(data).unwrap()).collect()
    }
}

pub struct Running(pub Server);

impl Running {
    pub fn custom(model: &Scripted, language: Language, scheduling: &Scheduling, settings: Settings) -> Self {
        let scheduling = &Scheduling { most_unread: MOST_UNREAD, ..scheduling.clone() };
        let (server, chat) = (Server::start(settings).unwrap(), Chat::new(model.start(scheduling).unwrap(), language));
        server.offer(Model { name: "test/model".into(), chat, defaults: Defaults::default() });
        Self(server)
    }

    pub fn new(model: &Scripted) -> Self {
        Self::custom(model, language(""), &Scheduling { parallel: 4, ..Scheduling::default() }, settings())
    }

    /// A model that emits `text` a byte at a time.
    pub fn emitting(sign: &str, text: &str) -> Self {
        let language = language(sign);
        Self::custom(&saying(language.tokenizer(), text, Pieces::Bytes), language, &Scheduling::default(), settings())
    }

    /// Like `emitting`, and the second value gives the text of the last prompt that was not cached.
    pub fn recording(text: &str) -> (Self, impl Fn() -> String + use<>) {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let (reader, log) = (language(""), seen.clone());
        let model = saying(reader.tokenizer(), text, Pieces::Bytes).on_step(move |step| {
            let mut seen = log.lock().unwrap();
            seen.resize(step.layout().spans[0].position, 0);
            if let Some((_, redlite_backend::Input::Ids(ids))) = step.inputs().next() {
                seen.extend(ids);
            }
            Ok(())
        });
        (Self::new(&model), move || reader.tokenizer().decode(&seen.lock().unwrap()))
    }

    /// A connection on which `start` has been sent.
    pub fn connect(&self, start: &str) -> TcpStream {
        let mut connection = TcpStream::connect(self.0.address()).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        connection.write_all(start.as_bytes()).unwrap();
        connection
    }

    /// With HTTP/1.0 a response is never chunked, and ends with its connection.
    pub fn send(&self, request: &str, headers: &str, body: &str) -> TcpStream {
        self.connect(&format!("{request} HTTP/1.0\r\n{headers}content-length: {}\r\n\r\n{body}", body.len()))
    }

    pub fn open(&self, path: &str, body: &Value) -> TcpStream {
        self.send(&format!("POST {path}"), "", &body.to_string())
    }

    pub fn get(&self, path: &str) -> Reply {
        Reply::read(self.send(&format!("GET {path}"), "", ""))
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        Reply::read(self.open(path, body))
    }

    pub fn ok(&self, path: &str, body: &Value) -> Value {
        let reply = self.post(path, body);
        assert_eq!(reply.status, 200, "{}", reply.body);
        reply.json()
    }

    pub fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let reply = self.post(path, &with(body.clone(), json!({"stream": true})));
        assert!(reply.status == 200 && reply.head.contains("text/event-stream"), "{}", reply.body);
        reply.events()
    }

    /// A Chat Completions choice, after checking that the deltas of a stream join to the same.
    pub fn chat(&self, body: &Value) -> Value {
        let choice = self.ok(CHAT, body)["choices"][0].take();
        let chunks: Vec<_> = self.stream(CHAT, body).iter_mut().map(|chunk| chunk["choices"][0].take()).collect();
        for key in ["content", "reasoning_content"] {
            let joined: String = chunks.iter().filter_map(|chunk| chunk["delta"][key].as_str()).collect();
            assert_eq!(joined, choice["message"][key].as_str().unwrap_or_default());
        }
        let calls = |message: &Value| message["tool_calls"].as_array().cloned().unwrap_or_default();
        let streamed: Vec<_> = chunks.iter().flat_map(|chunk| calls(&chunk["delta"])).collect();
        assert_eq!(streamed.len(), calls(&choice["message"]).len());
        for (index, (delta, whole)) in streamed.iter().zip(calls(&choice["message"])).enumerate() {
            assert_eq!((&delta["index"], &delta["function"]), (&json!(index), &whole["function"]));
        }
        assert_eq!(chunks.last().unwrap()["finish_reason"], choice["finish_reason"]);
        choice
    }

    pub fn metric(&self, name: &str) -> u64 {
        let (text, prefix) = (self.get("/metrics").body, format!("redlite_{name} "));
        text.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap().parse().unwrap()
    }
}
