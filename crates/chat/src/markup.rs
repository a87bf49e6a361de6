//! The tags with which models set reasoning, tool calls and pictures apart from text.

use crate::harmony::Mark;

pub const THINK: &str = "<think>";
pub const THINK_END: &str = "</think>";
pub const CALL: &str = "<tool_call>";
pub const CALL_END: &str = "</tool_call>";
pub const CALL_LIST: &str = "<|tool_call|>";
/// The one token inside each of DeepSeek's tags. The bars are U+FF5C.
pub const DSML: &str = "｜DSML｜";
/// With these DSML says whether a value is bare text or JSON.
pub const AS_STRING: &str = r#"string="true">"#;
pub const AS_JSON: &str = r#"string="false">"#;
/// The tokens that a reply is sorted by, which must reach its reader as text.
pub const SORTING: [&str; 9] =
    [THINK, THINK_END, CALL, CALL_END, DSML, Tags::GLM.key, Tags::GLM.key_end, Tags::GLM.value[0], Tags::GLM.value_end];
/// The tokens that open a turn after the system prompt, in DeepSeek's and GLM's templates.
pub const TURNS: [&str; 5] = ["<｜User｜>", "<｜Assistant｜>", "<|user|>", "<|assistant|>", "<|observation|>"];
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
    /// `<｜DSML｜invoke>` and `<｜DSML｜parameter>` inside one `<｜DSML｜tool_calls>`: DeepSeek V4.
    Dsml,
    /// A name, and then `<arg_key>` and `<arg_value>` in turn, inside `<tool_call>`: GLM.
    Glm,
}

impl Dialect {
    /// A template tells the model how to call tools, and so tells us.
    pub(crate) fn of_template(source: &str) -> Option<Self> {
        let signs: [(&[&str], _); 6] = [
            (&[Mark::Channel.spelling()], Self::Harmony),
            // Templates put these tags together from parts, and other versions of DSML name them otherwise.
            (&[DSML, "tool_calls>"], Self::Dsml),
            (&[Tags::XML.function], Self::Xml),
            (&[CALL, Tags::GLM.key], Self::Glm),
            (&[CALL_LIST], Self::List),
            (&[CALL], Self::Json),
        ];
        signs.into_iter().find(|(signs, _)| signs.iter().all(|sign| source.contains(sign))).map(|(_, dialect)| dialect)
    }

    /// The tag that the model is told to open a call with, and then those that models of this dialect are known to write in its place.
    pub(crate) fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Json => &[CALL],
            Self::List => &[CALL_LIST, CALL],
            Self::Harmony => &[],
            Self::Xml | Self::Dsml | Self::Glm => self.tags().openers,
        }
    }

    /// The spelling of a token that no call can be opened without.
    pub(crate) fn call_token(self) -> Option<&'static str> {
        if self == Self::Dsml { Some(DSML) } else { self.openers().first().copied() }
    }

    /// Its tags. Models that are told to write JSON sometimes write Qwen's XML.
    pub(crate) fn tags(self) -> &'static Tags {
        match self {
            Self::Dsml => &Tags::DSML,
            Self::Glm => &Tags::GLM,
            Self::Json | Self::Xml | Self::List | Self::Harmony => &Tags::XML,
        }
    }
}

/// What a model of some dialect writes inside each tag of a block of reasoning, and between that block and its answer.
pub fn thought_spacing(dialect: Option<Dialect>) -> [&'static str; 2] {
    if matches!(dialect, Some(Dialect::Dsml | Dialect::Glm)) { ["", ""] } else { ["\n", "\n\n"] }
}

/// The markup of a dialect that has tags for each argument, in the order in which it is written. It only looks like
/// XML: nothing in a value is escaped.
pub struct Tags {
    /// See [`Dialect::openers`].
    pub openers: &'static [&'static str],
    /// Before and after a tool's name.
    pub function: &'static str,
    pub name_end: &'static str,
    /// Before and after a parameter's name.
    pub key: &'static str,
    pub key_end: &'static str,
    /// One of these follows. The last is what is left where a model slips.
    pub value: &'static [&'static str],
    pub value_end: &'static str,
    pub function_end: &'static str,
    pub call_end: &'static str,
    /// Stands on both sides of a value.
    pub padding: &'static str,
    /// Follows a tool's name, and each parameter.
    pub gap: &'static str,
}

impl Tags {
    pub const XML: Self = Self {
        openers: &[CALL, "<function="],
        function: "<function=",
        name_end: ">",
        key: "<parameter=",
        key_end: ">",
        value: &[""],
        value_end: "</parameter>",
        function_end: "</function>",
        call_end: CALL_END,
        padding: "\n",
        gap: "\n",
    };
    pub const DSML: Self = Self {
        openers: &["<｜DSML｜tool_calls>", "<｜DSML｜toolcalls>", "<｜DSML｜invoke name=\""],
        function: "<｜DSML｜invoke name=\"",
        name_end: "\">",
        key: "<｜DSML｜parameter name=\"",
        key_end: "\"",
        value: &[AS_STRING, AS_JSON, ">"],
        value_end: "</｜DSML｜parameter>",
        function_end: "</｜DSML｜invoke>",
        call_end: "</｜DSML｜tool_calls>",
        padding: "",
        gap: "\n",
    };
    pub const GLM: Self = Self {
        openers: &[CALL],
        function: "",
        name_end: "",
        key: "<arg_key>",
        key_end: "</arg_key>",
        value: &["<arg_value>", ""],
        value_end: "</arg_value>",
        function_end: CALL_END,
        call_end: CALL_END,
        padding: "",
        gap: "",
    };

    /// Whether the model says which values are strings. Otherwise only a tool's schema can.
    pub fn is_typed(&self) -> bool {
        self.value.contains(&AS_JSON)
    }
}
