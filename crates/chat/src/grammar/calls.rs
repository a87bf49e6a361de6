//! The grammars of tool calls.
//!
//! A call has two: one up to the tool's name, and one from there on. So only the tools that the model names are
//! compiled, however many it is offered.
//!
//! In GLM's dialect nothing ends a name, and one may be the start of another. There a name has a grammar of its own,
//! which is left as soon as one is whole, and that of the arguments also allows the rest of any longer name.

use std::sync::Arc;

use serde_json::{Value, json};

use super::arguments::{Arguments, COMMA};
use super::compiler::{Compiler, Progress};
use super::harmony::Headers;
use super::lark::{Lark, literal, one_of};
use crate::Dialect;
use crate::markup::CALL;
use crate::toolbox::Toolbox;

pub(super) struct Calls {
    pub dialect: Dialect,
    pub tools: Arc<Toolbox>,
    /// Whether one call may follow another.
    pub several: bool,
}

impl Calls {
    /// What stands around a tool's name. No token may reach past the second, so it ends where tokenizers cut.
    fn around_name(&self) -> (&'static str, String) {
        let tags = self.dialect.tags();
        match self.dialect {
            Dialect::Xml | Dialect::Dsml => (tags.function, [tags.name_end, tags.gap].concat()),
            Dialect::Glm => (CALL, String::new()),
            Dialect::Json | Dialect::List | Dialect::Harmony => (r#"{"name": ""#, r#"", "arguments":"#.into()),
        }
    }

    /// The tool whose arguments come next, if a text ends there.
    pub fn named_by(&self, text: &[u8]) -> Option<&str> {
        let (before, after) = self.around_name();
        let text = text.strip_suffix(after.as_bytes())?;
        let is_named = |name: &&str| text.strip_suffix(name.as_bytes()).is_some_and(|t| t.ends_with(before.as_bytes()));
        self.tools.names().find(is_named)
    }

    fn name(&self, lark: &mut Lark) -> String {
        let (before, after) = self.around_name();
        lark.define(
            "NAME",
            &format!("{} {} {}", literal(before), one_of(self.tools.names().map(literal)), literal(&after)),
        )
    }

    /// From after the opening tag, or after `to=` in Harmony, up to the arguments.
    pub fn after_opener(&self, lark: &mut Lark, compiler: &Compiler) -> String {
        match self.dialect {
            Dialect::Harmony => Headers { lark, compiler }.recipient(&self.tools),
            Dialect::List => format!(r#""\n"? "[" {}"#, self.name(lark)),
            Dialect::Json | Dialect::Xml | Dialect::Dsml => format!(r#""\n"? {}"#, self.name(lark)),
            Dialect::Glm => lark.define("NAME", &one_of(self.tools.names().map(literal))),
        }
    }

    /// From the opening tag, or from the role in Harmony, up to the arguments, or in GLM's dialect up to the name.
    pub fn opening(&self, lark: &mut Lark, compiler: &Compiler) -> String {
        let Some(opener) = self.dialect.openers().first().map(|opener| compiler.tag(opener)) else {
            return Headers { lark, compiler }.call(&self.tools);
        };
        match self.dialect {
            Dialect::Glm => opener,
            Dialect::Dsml => format!(r#""\n\n"? {opener} {}"#, self.after_opener(lark, compiler)),
            _ => format!("{opener} {}", self.after_opener(lark, compiler)),
        }
    }

    /// Starts on a tool's arguments, if there is such a tool. A schema that cannot be compiled allows any.
    pub fn arguments(&self, compiler: &Compiler, name: &str) -> Option<Result<Progress, String>> {
        let longer = self.tools.names().filter_map(|other| other.strip_prefix(name));
        let longer: Vec<_> = longer.filter(|rest| self.dialect == Dialect::Glm && !rest.is_empty()).collect();
        let start = |parameters| Progress::new(compiler, self.rest(compiler, parameters, &longer));
        let any = json!({});
        Some(start(self.tools.parameters(name)?).or_else(|_| start(&any)))
    }

    pub fn any_arguments(&self, compiler: &Compiler) -> String {
        self.rest(compiler, &json!({}), &[])
    }

    /// From a tool's arguments, to the end of the answer or into the next call; or else the rest of a longer name.
    fn rest(&self, compiler: &Compiler, parameters: &Value, longer: &[&str]) -> String {
        let (mut lark, tags) = (Lark::default(), self.dialect.tags());
        let arguments = Arguments::new(&mut lark, compiler, tags, parameters);
        let body = match self.dialect {
            Dialect::Xml | Dialect::Glm => arguments.xml(),
            // A call without arguments may have an empty line in their place.
            Dialect::Dsml => format!(r#""\n"? {}"#, arguments.xml()),
            Dialect::Harmony => arguments.json(),
            Dialect::Json | Dialect::List => format!(r#"" "? {} "}}""#, arguments.json()),
        };
        let closing = format!(r#""\n"? {}"#, compiler.tag(tags.call_end));
        let end = match (self.dialect, self.several) {
            (Dialect::Harmony | Dialect::Glm, false) => String::new(),
            (Dialect::Harmony, true) => {
                format!("({} {})?", Headers { lark: &mut lark, compiler }.next(), self.opening(&mut lark, compiler))
            }
            (Dialect::Glm, true) => format!("({})?", self.opening(&mut lark, compiler)),
            (Dialect::List, false) => literal("]"),
            (Dialect::List, true) => format!(r#"("]" | {COMMA} {})"#, self.name(&mut lark)),
            (Dialect::Dsml, true) => format!("({closing} | {})", self.after_opener(&mut lark, compiler)),
            (_, false) => closing,
            (_, true) => format!(r#"{closing} ("\n"? {})?"#, self.opening(&mut lark, compiler)),
        };
        let mut forms = vec![format!("{body} {end}")];
        if !longer.is_empty() {
            forms.push(lark.define("NAME", &one_of(longer.iter().map(|rest| literal(rest)))));
        }
        lark.finish(&one_of(forms))
    }
}
