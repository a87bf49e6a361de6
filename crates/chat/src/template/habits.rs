//! What a template does with unusual input, found by trying it.

use serde_json::{Value, json};

use crate::markup::THINK_END;

/// The variable that says how long to reason.
pub(super) const EFFORT: &str = "reasoning_effort";
/// Its values in the APIs, from least to most.
const LEVELS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

pub(super) struct Habits {
    /// It renders a system message that is not the first, where it stands.
    pub late_system: bool,
    /// With reasoning off, an answer starts with an empty block of it.
    pub empty_thought: bool,
    /// What it puts between the parts of a message. A template that takes only strings leaves that to us.
    pub part_separator: &'static str,
    /// The places in [`LEVELS`] of those that it takes.
    levels: Vec<usize>,
}

impl Habits {
    /// `render` gives the template's text for some variables, unless it refuses them.
    pub fn new(source: &str, render: impl Fn(Value) -> Option<String>) -> Self {
        let asked = |content: Value, variable: &str, value: Value| {
            let messages = [json!({"role": "user", "content": content})];
            render(json!({"messages": messages, "add_generation_prompt": true, variable: value}))
        };
        let turns = [("user", "<1>"), ("system", "<2>"), ("user", "<3>")];
        let late_system = render(json!({"messages": turns.map(|(role, text)| json!({"role": role, "content": text}))}))
            .is_some_and(|text| turns.map(|(_, content)| text.find(content)).is_sorted() && text.contains(turns[0].1));
        let unthinking = |content| asked(content, "enable_thinking", false.into()).unwrap_or_default();
        let parts = ["<1>", "<2>"].map(|text| json!({"type": "text", "text": text}));

        // A level that it neither refuses nor names is one that it ignores, if any other word renders alike.
        let at_level = |level: &str| asked("<1>".into(), EFFORT, level.into());
        let unknown = at_level("unknown");
        let named = |level: &str| ['"', '\''].iter().any(|quote| source.contains(&format!("{quote}{level}{quote}")));
        let takes = |level: &str| at_level(level).is_some_and(|text| Some(text) != unknown || named(level));
        Self {
            late_system,
            empty_thought: unthinking("<1>".into()).trim_end().ends_with(THINK_END),
            part_separator: if unthinking(parts.to_vec().into()).contains("<1><2>") { "" } else { "\n" },
            levels: (0..LEVELS.len()).filter(|&place| source.contains(EFFORT) && takes(LEVELS[place])).collect(),
        }
    }

    /// The level that it takes which is nearest to one of the APIs'. Of two as near, the higher.
    pub fn nearest_effort(&self, level: &str) -> Option<&'static str> {
        let wanted = LEVELS.iter().position(|known| *known == level)?;
        self.levels.iter().rev().min_by_key(|place| place.abs_diff(wanted)).map(|&place| LEVELS[place])
    }
}
