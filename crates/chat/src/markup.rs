//! The tags with which models set reasoning, tool calls and pictures apart from text.

use crate::harmony::Mark;

pub const THINK: &str = "<think>";
pub const THINK_END: &str = "</think>";
pub const CALL: &str = "<tool_call>";
pub const CALL_END: &str = "</tool_call>";
pub const CALL_LIST: &str = "<|tool_call|>";
pub const FUNCTION: &str = "<function=";
pub const FUNCTION_END: &str = "</function>";
pub const PARAMETER: &str = "<parameter=";
pub const PARAMETER_END: &str = "</parameter>";
/// What stands for each token of a picture, and all that a template writes for one.
pub const PICTURE_PAD: &str = "<|image_pad|>";
pub const PICTURE: &str = "<|vision_start|><|image_pad|><|vision_end|>";

/// How a model writes tool calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// A JSON object inside `<tool_call>`: Qwen3 and Qwen3-Next.
    Json,
    /// `<function=…>` and `<parameter=…>` inside `<tool_call>`: Qwen3-Coder and Qwen3.5.
    Xml,
    /// A JSON list after `<|tool_call|>`: Granite 3.
    List,
    /// A message of its own, addressed to the tool: gpt-oss. Reasoning and the answer are messages too.
    Harmony,
}

impl Dialect {
    /// A template tells the model how to call tools, and so tells us.
    pub(crate) fn of_template(source: &str) -> Option<Self> {
        let signs = [
            (Mark::Channel.spelling(), Self::Harmony),
            (FUNCTION, Self::Xml),
            (CALL_LIST, Self::List),
            (CALL, Self::Json),
        ];
        signs.into_iter().find(|(sign, _)| source.contains(sign)).map(|(_, dialect)| dialect)
    }

    /// The tag that the model is told to open a call with, and then those that models of this dialect are known to write in its place.
    pub(crate) fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Json => &[CALL],
            Self::Xml => &[CALL, FUNCTION],
            Self::List => &[CALL_LIST, CALL],
            Self::Harmony => &[],
        }
    }
}
