//! What a template does with unusual input, found by trying it.

use serde_json::{Value, json};

use crate::Effort;
use crate::markup::{PICTURE, THINK, THINK_END};
use crate::reasoning::EFFORT;

pub(super) struct Habits {
    /// It renders a system message that is not the first, where it stands.
    pub late_system: bool,
    /// With reasoning off, an answer starts with an empty block of it.
    pub empty_thought: bool,
    /// What it puts between the parts of a message. A template that takes only strings leaves that to us.
    pub part_separator: &'static str,
    /// It writes a placeholder for a part that is a picture.
    pub takes_pictures: bool,
    /// `enable_thinking` changes the prompt.
    pub has_switch: bool,
    /// The model reasons when that variable is not set.
    pub reasons: bool,
    /// Those that it takes, in rising order.
    levels: Vec<Effort>,
}

impl Habits {
    /// `render` gives the template's text for some variables, unless it refuses them.
    pub fn new(source: &str, render: impl Fn(Value) -> Option<String>) -> Self {
        let asked = |content: Value, mut variables: Value| {
            variables["messages"] = json!([{"role": "user", "content": content}]);
            variables["add_generation_prompt"] = true.into();
            render(variables)
        };
        let turns = [("user", "<1>"), ("system", "<2>"), ("user", "<3>")];
        let late_system = render(json!({"messages": turns.map(|(role, text)| json!({"role": role, "content": text}))}))
            .is_some_and(|text| turns.map(|(_, content)| text.find(content)).is_sorted() && text.contains(turns[0].1));
        let unthinking = |content| asked(content, json!({"enable_thinking": false})).unwrap_or_default();
        let [unasked, on, off] = [("unused", true), ("enable_thinking", true), ("enable_thinking", false)]
            .map(|(variable, value)| asked("<1>".into(), json!({variable: value})).unwrap_or_default());
        let parts = ["<1>", "<2>"].map(|text| json!({"type": "text", "text": text}));
        let at_level = |level: &str| asked("<1>".into(), json!({"enable_thinking": true, EFFORT: level}));
        Self {
            late_system,
            empty_thought: off.trim_end().ends_with(THINK_END),
            has_switch: on != off,
            reasons: if on == off { unasked.trim_end().ends_with(THINK) } else { unasked == on },
            part_separator: if unthinking(parts.to_vec().into()).contains("<1><2>") { "" } else { "\n" },
            takes_pictures: unthinking(json!([{"type": "image"}])).contains(PICTURE),
            levels: if source.contains(EFFORT) { levels(source, at_level) } else { Vec::new() },
        }
    }

    /// The same for a Harmony template, which passes on any word though the model knows three, and always reasons.
    pub fn of_harmony(mut self) -> Self {
        self.levels.retain(|level| (Effort::Low..=Effort::High).contains(level));
        Self { reasons: true, ..self }
    }

    /// The level that it takes which is nearest to the one wanted. Of two as near, the higher.
    pub fn nearest_effort(&self, wanted: Effort) -> Option<Effort> {
        self.levels.iter().copied().rev().min_by_key(|&level| (level as usize).abs_diff(wanted as usize))
    }
}

/// The levels that a template takes, in rising order. `at_level` gives its text for a word.
fn levels(source: &str, at_level: impl Fn(&str) -> Option<String>) -> Vec<Effort> {
    // A level that it neither refuses nor names is one that it ignores, if any other word renders alike.
    let unknown = at_level("unknown");
    let named =
        |level: &Effort| ['"', '\''].iter().any(|quote| source.contains(&format!("{quote}{}{quote}", level.name())));
    let accepted = Effort::ALL.into_iter().filter(|level| at_level(level.name()).is_some());
    let (plain, mut levels): (Vec<_>, Vec<_>) = accepted.partition(|level| at_level(level.name()) == unknown);
    if plain.iter().any(named) {
        levels.extend(plain.into_iter().filter(named));
    } else if !levels.is_empty() {
        // DeepSeek's name only the levels that add to the prompt. The plain one is `high`, or `low` if that adds.
        levels.extend([Effort::High, Effort::Low].into_iter().find(|level| plain.contains(level)));
    }
    levels.sort_unstable();
    levels
}
