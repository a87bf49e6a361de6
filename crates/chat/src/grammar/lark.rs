//! Writes grammars in llguidance's Lark syntax.

use std::fmt::Write;

use serde_json::Value;

pub(super) const ANYTHING: &str = "/(?s:.*)/";

/// A rule's parameter has this many bits, which record the items that have come.
const BITS: usize = 64;
/// Of those, how many count the required items that have no bit of their own, if there are any.
const COUNTER_BITS: usize = 12;

/// A grammar in the making. Its methods add rules, and give an expression that refers to them.
#[derive(Default)]
pub(super) struct Lark {
    rules: String,
    count: usize,
}

/// Lark's strings are JSON's, but for the delete character.
pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7F', "\\u007f")
}

pub(super) fn one_of(choices: impl IntoIterator<Item = String>) -> String {
    format!("({})", choices.into_iter().collect::<Vec<_>>().join(" | "))
}

/// An expression, between `least` and `most` times.
pub(super) fn repeated(expression: &str, least: u64, most: Option<u64>) -> String {
    const LARGEST: u64 = i32::MAX as u64;
    if most == Some(0) {
        return literal("");
    }
    let most = most.filter(|&most| most < LARGEST).map(|most| most.to_string());
    format!("({expression}){{{},{}}}", least.min(LARGEST), most.unwrap_or_default())
}

impl Lark {
    /// The whole grammar.
    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.rules)
    }

    pub fn bytes(&self) -> usize {
        self.rules.len()
    }

    /// A name for a rule that is defined later, or for a terminal if `kind` is in capitals.
    pub fn name(&mut self, kind: &str) -> String {
        self.count += 1;
        format!("{kind}_{}", self.count)
    }

    pub fn add(&mut self, head: &str, expression: &str) {
        writeln!(self.rules, "{head}: {expression}").expect("a string takes any text");
    }

    pub fn define(&mut self, kind: &str, expression: &str) -> String {
        let name = self.name(kind);
        self.add(&name, expression);
        name
    }

    /// A terminal that ends as soon as it can. Others are greedy, and would take a closing tag for more text.
    pub fn shortest(&mut self, terminal: &str) -> String {
        let name = self.name("text");
        self.add(&format!("{name}[lazy]"), terminal);
        name
    }

    /// Items in any order, then `end`. The first `required` must come, and `other` may come any number of times.
    ///
    /// An item comes at most once while there is a bit for it. Past that, required items keep their order among
    /// themselves, and optional ones can be repeated.
    pub fn any_order(
        &mut self,
        items: &[String],
        required: usize,
        other: Option<String>,
        gap: &str,
        end: &str,
    ) -> String {
        if items.is_empty() {
            return other.map_or(end.into(), |other| format!("({other} ({gap} {other})*)? {end}"));
        }
        let marked = if required > BITS { BITS - COUNTER_BITS } else { items.len().min(BITS) };
        let counted = required.saturating_sub(marked).min((1 << COUNTER_BITS) - 1);
        let counter = format!("[{marked}:{BITS}]");
        let have = |bits: usize| match counted {
            0 => format!("is_ones([0:{bits}])"),
            _ => format!("and(is_ones([0:{bits}]), eq({counter}, {counted}))"),
        };
        let (next, after) = (self.name("next"), self.name("after"));
        let choice = |(index, item): (usize, &String)| match index.checked_sub(marked) {
            None => format!("{item} {after}::set_bit({index}) %if bit_clear({index})"),
            Some(place) if place < counted => format!("{item} {after}::incr({counter}) %if eq({counter}, {place})"),
            Some(_) => format!("{item} {after}::_"),
        };
        let other = other.map(|other| format!("{other} {after}::_"));
        let endless = other.is_some() || items.len() > marked + counted;
        let choices: Vec<_> = items.iter().enumerate().map(choice).chain(other).collect();
        self.add(&format!("{next}::_"), &choices.join(" | "));
        let more = if endless { String::new() } else { format!("%if not({})", have(marked)) };
        let done = if required == 0 { String::new() } else { format!("%if {}", have(required.min(marked))) };
        self.add(&format!("{after}::_"), &format!("{end} {done} | {gap} {next}::_ {more}"));
        self.define("items", &if required == 0 { format!("{next}::0 | {end}") } else { format!("{next}::0") })
    }
}
