//! Joins a model's tokenizer and template to an engine.

use std::borrow::Cow;
use std::sync::{Arc, Mutex, PoisonError};

use foldhash::HashMap;
use redlite_engine::{self as engine, Engine, Pixels, Sight};
use redlite_gguf::Metadata;

use crate::grammar::Grammars;
use crate::reply::Reader;
use crate::toolbox::Toolbox;
use crate::{Answer, Conversation, Dialect, Error, Input, Prompt, Request, Template, Tokenizer, ToolChoice};
use crate::{Picture, PictureError};

/// A bias that no logit overcomes.
const BANNED: f32 = -1e4;
/// Pictures whose check is remembered.
const MOST_VERDICTS: usize = 4 * Picture::MOST_COUNT;

/// How a model reads and writes text. It needs only the file's header, so it can be built while weights load.
pub struct Language {
    tokenizer: Arc<Tokenizer>,
    /// A model without a usable template still continues raw text.
    template: Result<Template, Error>,
    grammars: Grammars,
    /// That of the engine which it has been joined to.
    sight: engine::Result<Sight>,
}

impl Language {
    /// Builds the tokenizer and the template that a file describes.
    pub fn new(metadata: &Metadata) -> Result<Self, Error> {
        Self::with_template(metadata, None)
    }

    /// The same, with the source of a Jinja template in place of the file's, if one is given. That one must be usable.
    pub fn with_template(metadata: &Metadata, given: Option<&str>) -> Result<Self, Error> {
        let mut template = match (given, metadata.str("tokenizer.chat_template")) {
            (Some(source), _) => Ok(Template::given(source)?),
            (None, Some(source)) => Template::new(source),
            (None, None) => Err(Error::Template("the file has none".into())),
        };
        let tokenizer = Arc::new(Tokenizer::new(metadata)?);
        let is_harmony = template.as_ref().is_ok_and(|template| template.dialect() == Some(Dialect::Harmony));
        if is_harmony && !tokenizer.has_marks() {
            let reason = "it writes Harmony, whose tokens this model lacks".into();
            template =
                if given.is_some() { return Err(Error::GivenTemplate(reason)) } else { Err(Error::Template(reason)) };
        }
        Ok(Self { grammars: Grammars::new(tokenizer.clone()), template, tokenizer, sight: Err(engine::Error::NoTower) })
    }

    /// The tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The same, to keep after the model has been unloaded.
    pub fn shared_tokenizer(&self) -> Arc<Tokenizer> {
        self.tokenizer.clone()
    }

    /// The chat template, or why there is none.
    pub fn template(&self) -> Result<&Template, Error> {
        self.template.as_ref().map_err(Clone::clone)
    }

    /// What to put between the text parts of one message, for the prompt to be what the template makes of those parts.
    pub fn part_separator(&self) -> &'static str {
        self.template.as_ref().map_or("\n", Template::part_separator)
    }

    /// Whether the model has the tokens for [`Input::Infill`].
    pub fn can_infill(&self) -> bool {
        self.tokenizer.fim().is_some()
    }

    /// Whether the model will reason before it answers. Publishers recommend other sampling when it does not.
    pub fn reasons(&self, request: &Request) -> bool {
        let asked = self.template.as_ref().ok().zip(request.conversation());
        asked.is_some_and(|(template, conversation)| template.reasons(&settled(request, conversation, template)))
    }

    /// The tokens that a request puts before the model, given a context of any length.
    pub fn prompt(&self, request: &Request) -> Result<Prompt, Error> {
        self.prompt_within(request, usize::MAX)
    }

    fn prompt_within(&self, request: &Request, context: usize) -> Result<Prompt, Error> {
        let raw = |tokens| Ok(Prompt { tokens, ..Prompt::default() });
        match &request.input {
            Input::Text(text) => raw(self.tokenizer.encode_document(text)),
            Input::Tokens(tokens) => raw(tokens.clone()),
            Input::Infill(infill) => infill.prompt(&self.tokenizer, context - request.max_tokens.min(context / 4)),
            Input::Conversation(conversation) => {
                let template = self.template()?;
                template.prompt_seen(&settled(request, conversation, template), &self.tokenizer, &self.sight)
            }
        }
    }

    fn dialect(&self) -> Option<Dialect> {
        self.template.as_ref().ok()?.dialect()
    }

    fn for_engine(
        &self,
        request: &Request,
        prompt: Prompt,
        tools: &Arc<Toolbox>,
        copy: u64,
    ) -> Result<engine::Request, Error> {
        let mut sampling = request.sampling.clone();
        sampling.seed = sampling.seed.map(|seed| seed.wrapping_add(copy));
        if request.tool_choice == ToolChoice::None {
            let opener = self.dialect().and_then(|dialect| self.tokenizer.special(dialect.call_token()?));
            sampling.bias.retain(|&(token, _)| Some(token) != opener);
            sampling.bias.extend(opener.map(|token| (token, BANNED)));
        }
        let constraint = self.grammars.constraint(request, &prompt, self.dialect(), tools)?;
        Ok(engine::Request {
            sampling,
            stop_tokens: if request.ignore_eos { Vec::new() } else { self.tokenizer.end_tokens().to_vec() },
            max_tokens: request.max_tokens,
            pictures: prompt.pictures,
            boundaries: prompt.boundaries,
            departure: prompt.departure,
            logprobs: request.logprobs,
            constraint,
            speculation: request.speculation,
            cache: request.cache,
            ..engine::Request::new(prompt.tokens)
        })
    }
}

/// Reasoning has no bound, so where it can be left out, it comes before output of a fixed form only when asked for.
fn settled<'c>(request: &Request, conversation: &'c Conversation, template: &Template) -> Cow<'c, Conversation> {
    match conversation.thinking {
        None if request.is_constrained() && template.has_reasoning_switch() => {
            Cow::Owned(Conversation { thinking: Some(false), ..conversation.clone() })
        }
        _ => Cow::Borrowed(conversation),
    }
}

/// A loaded model that answers in text. Share it between threads by reference or in an `Arc`.
pub struct Chat {
    engine: Engine,
    language: Language,
    /// What decoding found of recent pictures, by their hashes. Clients send each again with every turn.
    verdicts: Mutex<HashMap<[u8; 32], Result<(), PictureError>>>,
}

impl Chat {
    /// Both must come from the same file.
    pub fn new(engine: Engine, language: Language) -> Self {
        Self { language: Language { sight: engine.sight(), ..language }, engine, verdicts: Mutex::default() }
    }

    /// The engine, for its plan and figures.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// The tokenizer and template.
    pub fn language(&self) -> &Language {
        &self.language
    }

    /// Refuses a picture that is damaged beyond its header, or that the budget has no room to decode.
    pub fn check_picture(&self, picture: &Picture) -> Result<(), Error> {
        let verdicts = || self.verdicts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(verdict) = verdicts().get(&picture.hash()) {
            return Ok(verdict.clone()?);
        }
        let _loan = self.engine.borrow(picture.decoding_bytes())?;
        let (verdict, mut verdicts) = (picture.check(), verdicts());
        if verdicts.len() >= MOST_VERDICTS {
            verdicts.clear();
        }
        verdicts.insert(picture.hash(), verdict.clone());
        Ok(verdict?)
    }

    /// Renders, tokenizes and checks a request on this thread, and queues it.
    pub fn submit(&self, request: &Request) -> Result<Answer, Error> {
        Ok(self.submit_all(std::slice::from_ref(request), 1)?.remove(0))
    }

    /// Queues `copies` of each request, all at once or none at all. The seed goes up by one from copy to copy.
    pub fn submit_all(&self, requests: &[Request], copies: usize) -> Result<Vec<Answer>, Error> {
        self.submit_prompts(requests.iter().zip(&self.prompts(requests)?), copies)
    }

    /// The first half of [`Chat::submit_all`]: checks requests, and gives each one's prompt.
    pub fn prompts(&self, requests: &[Request]) -> Result<Vec<Prompt>, Error> {
        let prompt = |request: &Request| {
            request.check()?;
            let prompt = self.language.prompt_within(request, self.engine.context())?;
            let (length, context) = (prompt.tokens.len(), self.engine.context());
            if length > context {
                return Err(engine::Error::ContextOverflow { prompt: length, context }.into());
            }
            let messages = request.conversation().into_iter().flat_map(|conversation| &conversation.messages);
            messages.flat_map(|message| &message.pictures).try_for_each(|inset| self.check_picture(&inset.picture))?;
            Ok(prompt)
        };
        requests.iter().map(prompt).collect()
    }

    /// The second half: queues requests, each with what [`Chat::prompts`] made of it.
    pub fn submit_prompts<'a>(
        &self,
        requests: impl IntoIterator<Item = (&'a Request, &'a Prompt)>,
        copies: usize,
    ) -> Result<Vec<Answer>, Error> {
        let (mut queued, mut readers) = (Vec::new(), Vec::new());
        for (request, prompt) in requests {
            let tools = Arc::new(Toolbox::new(&request.callable()));
            for copy in 0..copies {
                queued.push(self.language.for_engine(request, prompt.clone(), &tools, copy as u64)?);
                readers
                    .push((Reader::new(request, prompt, self.language.dialect(), tools.clone()), prompt.tokens.len()));
            }
        }
        let answer = |(events, (reader, length))| Answer::new(events, self.language.tokenizer.clone(), reader, length);
        Ok(self.engine.submit_all(queued)?.into_iter().zip(readers).map(answer).collect())
    }
}
