//! Constrained decoding: JSON that fits a schema, text that fits a grammar, and calls that fit their tools.

mod arguments;
mod calls;
mod compiler;
mod cost;
mod gbnf;
mod guide;
mod harmony;
mod lark;
#[cfg(test)]
mod tests;

use std::sync::{Arc, OnceLock};

use redlite_engine::Constraint;
use serde_json::{Value, json};

use crate::harmony::Header;
use crate::markup::{THINK, THINK_END, thought_spacing};
use crate::toolbox::Toolbox;
use crate::{Conversation, Dialect, Error, Prompt, Request, Tokenizer};
use calls::Calls;
use compiler::{Compiler, Progress};
use guide::{Guide, Stage};
use harmony::Headers;
use lark::{ANYTHING, Lark, literal, one_of};

/// Of one object in an answer's schema. The compiler recurses over them.
const MAX_PROPERTIES: usize = 2000;

/// Compiles grammars over one vocabulary.
pub(crate) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    /// Its tries are larger than the tokenizer, so they are built only if a request needs them.
    compiler: OnceLock<Result<Arc<Compiler>, Error>>,
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>) -> Self {
        Self { tokenizer, compiler: OnceLock::new() }
    }

    /// What keeps the answer to the form that the request demands, if it demands one.
    pub fn constraint(
        &self,
        request: &Request,
        prompt: &Prompt,
        dialect: Option<Dialect>,
        tools: &Arc<Toolbox>,
    ) -> Result<Option<Box<dyn Constraint>>, Error> {
        let harmony = request.conversation().filter(|_| dialect == Some(Dialect::Harmony));
        // No one token opens a call in Harmony, so it takes a grammar to ban them.
        let is_bound = request.is_constrained() || harmony.is_some() && request.bans_calls();
        if !is_bound && !request.callable().iter().any(|tool| tool.strict) {
            return Ok(None);
        }
        let compiler = self.compiler.get_or_init(|| Compiler::new(self.tokenizer.clone()).map(Arc::new)).clone()?;
        let calls = |dialect| Calls { dialect, tools: tools.clone(), several: request.parallel_calls };
        let calls = dialect.filter(|_| !tools.is_empty()).map(calls);
        let stage = if is_bound {
            let what = if request.grammar.is_some() { "grammar" } else { "schema" };
            let refuse = |reason| Error::Request(format!("the {what} cannot be enforced: {reason}"));
            let first = first_stage(request, prompt, dialect, calls.as_ref(), harmony, &compiler);
            Stage::Bound(Box::new(first.map_err(refuse)?))
        } else {
            Stage::Free { in_reasoning: prompt.in_reasoning }
        };
        Ok(Some(Box::new(Guide { compiler, calls, stage, tail: Vec::new(), header: harmony.map(Header::after) })))
    }
}

/// Reasoning, and then the answer or the start of a call.
fn first_stage(
    request: &Request,
    prompt: &Prompt,
    dialect: Option<Dialect>,
    calls: Option<&Calls>,
    harmony: Option<&Conversation>,
    compiler: &Compiler,
) -> Result<Progress, String> {
    let (mut lark, mut forms) = (Lark::default(), Vec::new());
    if let Some(schema) = request.schema.as_ref().filter(|_| !request.must_call()) {
        forms.push(lark.define("answer", &json(schema)?));
    }
    if let Some(grammar) = &request.grammar {
        forms.push(gbnf::translate(grammar, &compiler.tokenizer, &mut lark)?);
    }
    if let Some(conversation) = harmony {
        forms.extend((!request.is_constrained()).then(|| ANYTHING.to_owned()));
        let start = Headers { lark: &mut lark, compiler }.reply(conversation, forms, calls.map(|calls| &*calls.tools));
        return Progress::new(compiler, lark.finish(&start));
    }
    forms.extend(calls.map(|calls| calls.opening(&mut lark, compiler)));
    let [_, after] = thought_spacing(dialect).map(literal);
    let mut rest_of_thought = || lark.shortest(&format!("{ANYTHING} {}", literal(THINK_END))) + " " + &after;
    let thought = match request.conversation().and_then(|conversation| conversation.thinking) {
        _ if prompt.in_reasoning => rest_of_thought(),
        Some(true) if compiler.tokenizer.special(THINK).is_some() => {
            format!("({} {})?", literal(THINK), rest_of_thought())
        }
        _ => String::new(),
    };
    Progress::new(compiler, lark.finish(&format!("{thought} {}", one_of(forms))))
}

/// JSON that fits a schema. Spacing is fixed, since a model that may write white space can go on doing so for ever.
fn json(schema: &Value) -> Result<String, String> {
    let mut schema = match schema {
        _ if cost::Size::of(schema).widest > MAX_PROPERTIES => {
            return Err(format!("an object in it has more than {MAX_PROPERTIES} properties"));
        }
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => return Err("it must be a JSON object".into()),
    };
    schema["x-guidance"] =
        json!({"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": false, "coerce_one_of": true});
    Ok(format!("%json {schema}"))
}
