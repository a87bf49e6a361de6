//! The life of a request for text, whichever API it came through and whether or not it streams.

use std::fmt::Write as _;
use std::io;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::future::select_all;
use futures_util::{StreamExt, stream};
use redlite_chat::{Answer, Event, Request};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};

use crate::Model;
use crate::app::App;
use crate::cost;
use crate::failure::{Failure, Family};
use crate::field::Field;

/// One API: how to read its request, and how to write what comes of it.
pub trait Api: Sized + Send + 'static {
    const FAMILY: Family;

    /// One request for each prompt, and the writer of the response.
    fn read(body: &Field, app: &Arc<App>, model: &Model) -> Result<(Vec<Request>, Self), Failure>;

    /// How many answers each prompt gets.
    fn copies(&self) -> usize {
        1
    }

    /// The memory that it holds until the response is whole, if that depends on the request.
    fn kept_bytes(&self) -> usize {
        0
    }

    /// The requests are queued, and the first one's prompt has this many tokens.
    fn open(&mut self, _prompt_tokens: usize, _out: &mut Frames) {}

    fn event(&mut self, choice: usize, event: Event, out: &mut Frames);

    /// Nothing has been sent for a while.
    fn ping(&mut self, out: &mut Frames) {
        out.comment("ping");
    }

    /// Every choice has finished.
    fn close(&mut self, _out: &mut Frames) {}

    fn fail(&mut self, failure: &Failure, out: &mut Frames) {
        out.data(|| failure.body(Self::FAMILY));
    }

    /// The response to a request that does not stream, once it is closed.
    fn whole(&self) -> Value;
}

/// Server-sent events that have not been sent yet. For a response that does not stream, none are even made.
pub struct Frames {
    text: String,
    streaming: bool,
}

impl Frames {
    pub fn is_streaming(&self) -> bool {
        self.streaming
    }

    fn write(&mut self, text: std::fmt::Arguments) {
        if self.streaming {
            self.text.write_fmt(text).expect("a string takes any text");
        }
    }

    pub fn comment(&mut self, text: &str) {
        self.write(format_args!(": {text}\n\n"));
    }

    pub fn data(&mut self, data: impl FnOnce() -> Value) {
        if self.streaming {
            self.write(format_args!("data: {}\n\n", data()));
        }
    }

    /// An event whose name is also the `type` of its data.
    pub fn event(&mut self, name: &str, data: impl FnOnce() -> Value) {
        self.write(format_args!("event: {name}\n"));
        self.data(|| merged(json!({"type": name}), data()));
    }

    pub fn done(&mut self) {
        self.write(format_args!("data: [DONE]\n\n"));
    }
}

/// An object with the fields of both.
pub fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(fields), Value::Object(more)) = (&mut object, more) {
        fields.extend(more);
    }
    object
}

/// Dropping it, as happens when the client goes away, cancels its answers.
struct Exchange<A> {
    app: Arc<App>,
    writer: A,
    /// The unfinished answers, each with its place among the choices.
    answers: Vec<(usize, Answer)>,
    frames: Frames,
    _share: OwnedSemaphorePermit,
}

/// How far an exchange got.
enum Progress {
    Wrote,
    Silent,
    Ended(Result<(), Failure>),
}

impl<A: Api> Exchange<A> {
    /// Runs until there is something to send, or it is time to show life.
    async fn advance(&mut self) -> Progress {
        let deadline = Instant::now() + self.app.settings.keep_alive;
        while self.frames.text.is_empty() {
            let events = self.answers.iter_mut().map(|(_, answer)| Box::pin(answer.next_async()));
            let Ok((event, at)) = timeout_at(deadline, select_all(events)).await.map(|(event, at, _)| (event, at))
            else {
                return Progress::Silent;
            };
            let event = match event.expect("an answer is removed at its last event") {
                Ok(event) => event,
                Err(error) => {
                    tracing::error!("a request failed: {error}");
                    return Progress::Ended(Err(error.into()));
                }
            };
            let choice = self.answers[at].0;
            if let Event::Finished(outcome) = &event {
                self.app.metrics.record(outcome);
                self.answers.remove(at);
            }
            self.writer.event(choice, event, &mut self.frames);
            if self.answers.is_empty() {
                self.writer.close(&mut self.frames);
                return Progress::Ended(Ok(()));
            }
        }
        Progress::Wrote
    }

    fn streamed(self) -> Response {
        let chunks = stream::unfold(Some(self), async |exchange| {
            let mut exchange = exchange?;
            let progress = exchange.advance().await;
            match &progress {
                Progress::Silent => exchange.writer.ping(&mut exchange.frames),
                Progress::Ended(Err(failure)) => exchange.writer.fail(failure, &mut exchange.frames),
                Progress::Wrote | Progress::Ended(Ok(())) => {}
            }
            let text = std::mem::take(&mut exchange.frames.text);
            Some((io::Result::Ok(text), (!matches!(progress, Progress::Ended(_))).then_some(exchange)))
        });
        let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
        (headers, [("x-accel-buffering", "no")], Body::from_stream(chunks)).into_response()
    }

    /// A slow response starts early with white space, which JSON allows, so that the client does not time out. A
    /// failure after that breaks the connection, since the status has been sent and must not stand.
    async fn whole(mut self) -> Result<Response, Failure> {
        if let Progress::Ended(end) = self.advance().await {
            return end.map(|()| Json(self.writer.whole()).into_response());
        }
        let space = || io::Result::Ok(" ".to_owned());
        let rest = stream::unfold(Some(self), move |exchange| async move {
            let mut exchange = exchange?;
            Some(match exchange.advance().await {
                Progress::Ended(Ok(())) => (Ok(exchange.writer.whole().to_string()), None),
                Progress::Ended(Err(failure)) => (Err(io::Error::other(failure.message)), None),
                Progress::Wrote | Progress::Silent => (space(), Some(exchange)),
            })
        });
        Ok(([(CONTENT_TYPE, "application/json")], Body::from_stream(stream::iter([space()]).chain(rest)))
            .into_response())
    }
}

/// Reads a body, and works on it off the thread that moves every stream's tokens.
async fn with_body<T: Send + 'static>(
    app: Arc<App>,
    body: Body,
    work: impl FnOnce(&Field, &Arc<App>, &Model) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let mut received = app.bodies.read(body).await?;
    tokio::task::spawn_blocking(move || work(&Field::root(&received.parse()?), &app, app.model()?)).await?
}

/// The handler of every endpoint that generates text.
pub async fn answer<A: Api>(State(app): State<Arc<App>>, body: Body) -> Response {
    let start = |body: &Field, app: &Arc<App>, model: &Model| {
        let mut frames = Frames { text: String::new(), streaming: body.at("stream").or_default()? };
        let (requests, mut writer) = A::read(body, app, model)?;
        let (prompts, copies) = (model.chat.prompts(&requests)?, writer.copies());
        let each = requests
            .iter()
            .zip(&prompts)
            .map(|(request, prompt)| cost::to_keep(request) + size_of_val(&prompt.tokens[..]));
        let _share = app.bodies.keep(writer.kept_bytes() + copies * each.sum::<usize>())?;
        let answers = model.chat.submit_prompts(requests.iter().zip(&prompts), copies)?;
        writer.open(answers[0].prompt_tokens(), &mut frames);
        Ok(Exchange { app: app.clone(), writer, answers: answers.into_iter().enumerate().collect(), frames, _share })
    };
    let response = match with_body(app, body, start).await {
        Ok(exchange) if exchange.frames.streaming => Ok(exchange.streamed()),
        Ok(exchange) => exchange.whole().await,
        Err(failure) => Err(failure),
    };
    response.unwrap_or_else(|failure| failure.response(A::FAMILY))
}

/// Answers with what `show` makes of a request's prompt, without running it.
async fn inspect<A: Api>(app: Arc<App>, body: Body, show: fn(&Model, &[u32]) -> Value) -> Response {
    let prompt = move |body: &Field, app: &Arc<App>, model: &Model| {
        Ok(show(model, &model.chat.language().prompt(&A::read(body, app, model)?.0[0])?.tokens))
    };
    let shown = with_body(app, body, prompt).await;
    shown.map_or_else(|failure| failure.response(A::FAMILY), |shown| Json(shown).into_response())
}

pub async fn count_tokens<A: Api>(State(app): State<Arc<App>>, body: Body) -> Response {
    let count = |_: &Model, tokens: &[u32]| match A::FAMILY {
        Family::Anthropic => json!({"input_tokens": tokens.len()}),
        Family::OpenAi => json!({"object": "response.input_tokens", "input_tokens": tokens.len()}),
    };
    inspect::<A>(app, body, count).await
}

pub async fn show_prompt<A: Api>(State(app): State<Arc<App>>, body: Body) -> Response {
    inspect::<A>(app, body, |model, tokens| json!({"prompt": model.chat.language().tokenizer().decode(tokens)})).await
}
