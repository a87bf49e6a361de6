//! The life of a request for text, whichever API it came through and whether or not it streams.
//!
//! An answer's events are read only as fast as the client takes what they become, so the engine sees when it lags.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::future::{Either, select_all};
use futures_util::stream;
use redlite_chat::{Answer, Event, Prompt, Request};
use redlite_engine::Loan;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use crate::api::pictures::Pictures;
use crate::app::App;
use crate::failure::{Failure, Family};
use crate::field::Field;
use crate::model::Model;
use crate::models::{Lease, Models};
use crate::output::{Frames, Output};
use crate::peer::Peer;
use crate::room::{self, Kept, Preparing};
use crate::{body, cost};

/// A larger body takes milliseconds to measure, which would hold up every stream's tokens.
const QUICK_BYTES: usize = 256 << 10;
/// A response up to this size is sent in one piece, with its length.
const SHORT_BYTES: usize = 16 << 10;
/// What `sse_ping_interval` is when it turns pings off.
const NEVER: Duration = Duration::from_secs(i32::MAX as u64);

/// What an API has at hand while it reads a request.
pub struct Context<'a> {
    pub app: &'a Arc<App>,
    pub model: &'a Model,
    pub share: &'a mut Preparing,
    pub pictures: &'a Pictures<'a>,
    /// The bytes of the body that were taken for pictures, and the memory that was borrowed for them.
    presumed: Option<(usize, Loan)>,
}

impl Context<'_> {
    /// An API's reading of a body. What only looked like a picture is now charged as text.
    fn read<A: Api>(&mut self, body: &Field) -> Result<(Vec<Request>, A), Failure> {
        let (read, spelled) = (A::read(body, self)?, self.pictures.spelled());
        let text = self.presumed.as_ref().map_or(0, |(bytes, _)| bytes.saturating_sub(spelled));
        self.share.grow(cost::to_spell(text) + cost::to_place(self.pictures.tokens()))?;
        // The parsed body is all that is left of it.
        self.presumed.iter_mut().for_each(|(bytes, loan)| loan.shrink_to(*bytes as u64));
        Ok(read)
    }
}

/// A response for which nothing is run, and the memory that it holds until it has been sent.
pub type Shown = Result<(Output, usize), Failure>;

/// One API: how to read its request, and how to write what comes of it.
pub trait Api: Sized + Send + 'static {
    const FAMILY: Family;
    /// Whether a stream ends with the whole reply, which must then be held as if it did not stream.
    const REPEATS_REPLY: bool = false;

    /// One request for each prompt, and the writer of the response.
    fn read(body: &Field, context: &mut Context) -> Result<(Vec<Request>, Self), Failure>;

    /// How many answers each prompt gets.
    fn copies(&self) -> usize {
        1
    }

    /// The memory that it holds of the request until the response is whole.
    fn kept_bytes(&self) -> usize {
        0
    }

    /// The requests are queued, and each choice's prompt has this many tokens.
    fn open(&mut self, _prompt_tokens: &[usize], _out: &mut Frames) {}

    fn event(&mut self, choice: usize, event: Event, out: &mut Frames);

    /// Whether the answers should end here, though the model has more to say.
    fn has_enough(&self) -> bool {
        false
    }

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
    fn whole(&self) -> Output;
}

/// Dropping it, as happens when the client goes away, cancels its answers.
struct Exchange<A> {
    app: Arc<App>,
    writer: A,
    /// The unfinished answers, each with its place among the choices.
    answers: Vec<(usize, Answer)>,
    /// Until they have ended. The client may take the rest of the response while another model runs.
    lease: Option<Lease>,
    /// For each choice, the bytes that the writer holds of it.
    held: Vec<usize>,
    frames: Frames,
    keep_alive: Duration,
    share: Kept,
    _pictures: Loan,
}

impl<A: Api> Exchange<A> {
    fn start(body: &Field, context: &mut Context) -> Result<Self, Failure> {
        let mut frames = Frames::new(body.at("stream").or_default()?);
        let keep_alive = match body.at("sse_ping_interval").limit()?.filter(|_| frames.is_streaming()) {
            None => context.app.settings.keep_alive,
            Some(0) => NEVER,
            Some(seconds) => Duration::from_secs(seconds as u64).min(NEVER),
        };
        let (requests, mut writer) = context.read::<A>(body)?;
        let chat = &context.model.chat;
        chat.engine().await_health().map_err(redlite_chat::Error::from)?;
        let (prompts, copies) = (chat.prompts(&requests)?, writer.copies());
        let each = || requests.iter().zip(&prompts);
        if Self::holds_reply(&frames) {
            let reply = |(request, prompt)| asked_logprobs(request, prompt, chat.engine().context());
            room::check_reply(copies * each().map(reply).sum::<usize>())?;
        }
        let kept = each().map(|(request, prompt)| cost::to_keep(request) + size_of_val(&prompt.tokens[..]));
        let share = context.share.keep(writer.kept_bytes() + copies * kept.sum::<usize>())?;
        let files = requests.iter().map(cost::of_pictures).sum::<usize>();
        let _pictures = chat.engine().borrow_ahead(files as u64).map_err(redlite_chat::Error::from)?;
        let answers: Vec<_> = chat.submit_prompts(each(), copies)?.into_iter().enumerate().collect();
        writer.open(&Vec::from_iter(answers.iter().map(|(_, answer)| answer.prompt_tokens())), &mut frames);
        Ok(Self {
            app: context.app.clone(),
            writer,
            held: vec![0; answers.len()],
            answers,
            lease: None,
            frames,
            keep_alive,
            share,
            _pictures,
        })
    }

    fn holds_reply(frames: &Frames) -> bool {
        A::REPEATS_REPLY || !frames.is_streaming()
    }

    /// Takes events until there is something to send, every answer has ended, or it is time to show life.
    async fn advance(&mut self) -> Result<(), Failure> {
        let deadline = Instant::now() + self.keep_alive;
        while self.frames.output.is_empty() && !self.answers.is_empty() {
            let events = self.answers.iter_mut().map(|(_, answer)| Box::pin(answer.next_async()));
            let Ok((event, at)) = timeout_at(deadline, select_all(events)).await.map(|(event, at, _)| (event, at))
            else {
                break;
            };
            let (choice, event) = (self.answers[at].0, event.expect("an answer is removed at its last event")?);
            self.held[choice] += cost::of_event(&event);
            self.share.set_reply(self.held.iter().sum())?;
            if let Event::Finished(outcome) = &event {
                self.app.metrics.record(outcome);
                self.answers.remove(at);
            }
            self.writer.event(choice, event, &mut self.frames);
            if self.writer.has_enough() {
                self.answers.clear();
            }
            if !Self::holds_reply(&self.frames) && !self.frames.output.is_empty() {
                self.held[choice] = 0;
            }
        }
        Ok(())
    }

    /// Makes the next part of the response. A slow one that does not stream starts with white space, which JSON
    /// allows, so that the client does not time out.
    async fn write(&mut self) -> Result<(), Failure> {
        let streaming = self.frames.is_streaming();
        if let Err(failure) = self.advance().await {
            tracing::error!("a request failed: {}", failure.message);
            (self.answers, self.lease) = Default::default();
            self.writer.fail(&failure, &mut self.frames);
            return if streaming { Ok(()) } else { Err(failure) };
        }
        if self.answers.is_empty() {
            self.lease = None;
            self.writer.close(&mut self.frames);
        } else if self.frames.output.is_empty() {
            self.writer.ping(&mut self.frames);
        }
        if !streaming {
            self.frames.output = if self.answers.is_empty() { self.writer.whole() } else { Output::text(" ") };
        }
        Ok(())
    }

    /// A failure that cannot be sent as an event breaks the connection, since the status must not stand.
    fn into_body(self) -> Body {
        Body::from_stream(stream::try_unfold(self, async |mut this| {
            if this.frames.output.is_empty() && !this.answers.is_empty() {
                this.write().await.map_err(|failure| io::Error::other(failure.message))?;
            }
            io::Result::Ok(this.frames.output.next().map(|chunk| (chunk, this)))
        }))
    }

    async fn respond(mut self, lease: Lease) -> Result<Response, Failure> {
        self.lease = Some(lease);
        if self.frames.is_streaming() {
            let headers = [(CONTENT_TYPE, "text/event-stream"), (CACHE_CONTROL, "no-cache")];
            return Ok((headers, [("x-accel-buffering", "no")], self.into_body()).into_response());
        }
        self.write().await?;
        Ok(as_json(if self.answers.is_empty() { deliver(self.frames.output, self.share) } else { self.into_body() }))
    }
}

/// What a request's log-probabilities take if it runs to a limit that it has named.
fn asked_logprobs(request: &Request, prompt: &Prompt, context: usize) -> usize {
    let is_named = request.ignore_eos || request.max_tokens < context;
    let tokens = if is_named { request.max_tokens.min(context - prompt.tokens.len()) } else { 0 };
    tokens * request.logprobs.map_or(0, cost::of_logprobs)
}

/// A body that keeps its share until the client has taken it.
fn deliver(mut output: Output, share: Kept) -> Body {
    let first = output.next().unwrap_or_default();
    if output.is_empty() && first.len() <= SHORT_BYTES {
        return first.into();
    }
    Body::from_stream(stream::iter(std::iter::once(first).chain(output).map(move |chunk| {
        let _held = &share;
        io::Result::Ok(chunk)
    })))
}

fn as_json(body: Body) -> Response {
    ([(CONTENT_TYPE, "application/json")], body).into_response()
}

/// Reads a body, waits for the model that it names, and works on it off the thread that moves every stream's tokens.
async fn with_body<T: Send + 'static>(
    app: Arc<App>,
    peer: Peer,
    body: Body,
    work: impl FnOnce(&Field, &mut Context) -> Result<T, Failure> + Send + 'static,
) -> Result<(T, Lease), Failure> {
    let (bytes, mut reading) = app.bodies.read(body, &peer, app.settings.patience, app.models().ok()).await?;
    let is_quick = bytes.len() <= QUICK_BYTES;
    let measure = move || Ok::<_, Failure>((cost::to_prepare(&bytes)?, body::model_name(&bytes)?, bytes));
    let (measured, name, bytes) = if is_quick { measure() } else { spawn_blocking(measure).await? }?;
    let presumed = if app.models().is_ok_and(Models::any_sees) { measured.picture_bytes } else { 0 };
    let (cost, borrowed) = (measured.as_text - cost::to_spell(presumed), std::mem::take(&mut reading.loans));
    room::check_preparing(cost)?;
    let entry = app.models()?.meant(name.as_deref());
    drop(name);
    let (lease, held) = match entry.try_lease() {
        Some(lease) => (lease, Either::Left(reading)),
        // That can take minutes, in which other bodies must be read.
        None => {
            let waiting = app.room.keep(bytes.capacity().min(body::MAX_BYTES))?;
            drop(reading);
            (entry.lease().await?, Either::Right(waiting))
        }
    };
    let mut share = app.room.prepare(cost).await?;
    drop((held, borrowed));
    spawn_blocking(move || {
        let borrow = || lease.chat.engine().borrow((cost::PER_PICTURE_BYTE * presumed) as u64);
        let loan = (presumed > 0).then(borrow).transpose().map_err(redlite_chat::Error::from)?;
        let (body, pictures) = (body::parse(bytes)?, Pictures::new(&lease.chat));
        let presumed = loan.map(|loan| (presumed, loan));
        let context = &mut Context { app: &app, model: &lease, share: &mut share, pictures: &pictures, presumed };
        Ok((work(&Field::root(&body), context)?, lease))
    })
    .await?
}

/// The handler of every endpoint that generates text.
pub async fn answer<A: Api>(State(app): State<Arc<App>>, Extension(peer): Extension<Peer>, body: Body) -> Response {
    let response = async {
        let (exchange, lease) = with_body(app, peer, body, Exchange::<A>::start).await?;
        exchange.respond(lease).await
    };
    response.await.unwrap_or_else(|failure| failure.response(A::FAMILY))
}

/// Answers with what `show` makes of a body.
async fn show(
    (app, peer, body): (Arc<App>, Peer, Body),
    family: Family,
    show: impl FnOnce(&Field, &mut Context) -> Shown + Send + 'static,
) -> Response {
    let shown = with_body(app, peer, body, move |body, context| {
        let (output, bytes) = show(body, context)?;
        Ok(deliver(output, context.share.keep(bytes)?))
    });
    shown.await.map_or_else(|failure| failure.response(family), |(body, _)| as_json(body))
}

/// The handler of endpoints that ask only the tokenizer.
pub async fn look_up(
    State(app): State<Arc<App>>,
    Extension(peer): Extension<Peer>,
    body: Body,
    find: fn(&Field, &mut Context) -> Shown,
) -> Response {
    show((app, peer, body), Family::OpenAi, find).await
}

/// Answers with what `describe` makes of a request's prompt.
async fn inspect<A: Api>(app: Arc<App>, peer: Peer, body: Body, describe: fn(&Model, &[u32]) -> Value) -> Response {
    let shown = show((app, peer, body), A::FAMILY, move |body, context| {
        let prompt = context.model.chat.language().prompt(&context.read::<A>(body)?.0[0])?;
        Ok(Output::held(describe(context.model, &prompt.tokens)))
    });
    shown.await
}

pub async fn count_tokens<A: Api>(
    State(app): State<Arc<App>>,
    Extension(peer): Extension<Peer>,
    body: Body,
) -> Response {
    let count = |_: &Model, tokens: &[u32]| match A::FAMILY {
        Family::Anthropic => json!({"input_tokens": tokens.len()}),
        Family::OpenAi => json!({"object": "response.input_tokens", "input_tokens": tokens.len()}),
    };
    inspect::<A>(app, peer, body, count).await
}

pub async fn show_prompt<A: Api>(
    State(app): State<Arc<App>>,
    Extension(peer): Extension<Peer>,
    body: Body,
) -> Response {
    let show = |model: &Model, tokens: &[u32]| json!({"prompt": model.chat.language().tokenizer().decode(tokens)});
    inspect::<A>(app, peer, body, show).await
}
