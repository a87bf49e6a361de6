//! A server whose model says what a script tells it to, for checking clients against known output.
//!
//! `scripted MODEL.gguf SCRIPT.json` takes the tokenizer and template from the model. The script is a list of
//! `[cue, reply]`: the model gives the reply whose cue comes latest in the prompt. Outside ChatML a reply must end its own
//! turn. It prints its address.

use std::error::Error;
use std::time::Duration;

use redlite_chat::scripted::next_of;
use redlite_chat::{Chat, Defaults, Language, Tokenizer};
use redlite_engine::scripted::Scripted;
use redlite_engine::{Scheduling, Speculation};
use redlite_gguf::Gguf;
use redlite_server::{MOST_UNREAD, Model, Server, Settings};

/// Slow enough that a client can be seen to stream.
const STEP: Duration = Duration::from_millis(3);

fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let [_, model, script] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: scripted MODEL.gguf SCRIPT.json".into());
    };
    let file = Gguf::open(model)?;
    let tokenizer = Tokenizer::new(file.metadata())?;
    let script: Vec<(String, String)> = serde_json::from_slice(&std::fs::read(script)?)?;
    let encode = |(cue, reply): (String, String)| (cue, tokenizer.encode(&(reply + "<|im_end|>")));
    let script: Vec<_> = script.into_iter().map(encode).collect();
    let mut scripted = Scripted::new(tokenizer.vocabulary(), move |history| {
        let text = tokenizer.decode(history);
        let prompt = text.rsplit_once("<|im_start|>").map_or(&*text, |(prompt, _)| prompt);
        let (_, reply) = script.iter().max_by_key(|(cue, _)| prompt.rfind(cue)).expect("a script that is not empty");
        next_of(reply, history)
    });
    scripted.capacity.context = 262_144;
    let slowed = scripted.seeing(16, |_| ()).on_step(|_| {
        std::thread::sleep(STEP);
        Ok(())
    });
    let engine = slowed.start(&Scheduling { parallel: 4, most_unread: MOST_UNREAD, ..Scheduling::default() })?;

    let server = Server::start(Settings { address: "127.0.0.1:0".parse()?, ..Settings::default() })?;

    let chat = Chat::new(engine, Language::new(file.metadata())?);
    let defaults = Defaults { speculation: Speculation::Off, ..Defaults::default() };
    Ok(server.run(Model { name: "scripted".into(), chat, defaults })?)
}
