//! The tools that one answer may call.

use std::sync::OnceLock;

use serde_json::Value;

use crate::Tool;

/// An agent offers hundreds of tools and an answer calls few, so a schema is kept as text until it is needed. That
/// takes a tenth of the room.
pub(crate) struct Toolbox(Vec<Entry>);

struct Entry {
    name: String,
    text: Box<str>,
    parameters: OnceLock<Value>,
}

impl Toolbox {
    pub fn new(tools: &[&Tool]) -> Self {
        let entry = |tool: &&Tool| Entry {
            name: tool.name.clone(),
            text: tool.parameters.to_string().into(),
            parameters: OnceLock::new(),
        };
        Self(tools.iter().map(entry).collect())
    }

    /// What one tool takes before it is called.
    pub fn bytes_of(tool: &Tool) -> usize {
        size_of::<Entry>() + tool.name.len() + tool.parameters.to_string().len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().map(|entry| entry.name.as_str())
    }

    /// The schema of a tool, if there is such a tool.
    pub fn parameters(&self, name: &str) -> Option<&Value> {
        let entry = self.0.iter().find(|entry| entry.name == name)?;
        // Only nesting past the parser's limit can fail, and such a schema then allows anything.
        Some(entry.parameters.get_or_init(|| serde_json::from_str(&entry.text).unwrap_or(true.into())))
    }
}
