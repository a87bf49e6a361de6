//! Cuts text into the words that merges never cross.

use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+";
/// DeepSeek's, which leaves out digits, and characters such as controls unless letters follow.
const DEEPSEEK: &str = r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+";
/// Up to three digits, or a run of Chinese characters and kana.
const DEEPSEEK_ISOLATED: &str = r"\p{N}{1,3}|[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+";
const CONTRACTION: &str = "'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])";

/// The later scheme, given its class of letters and its longest run of digits.
fn gpt4(letters: &str, digits: usize) -> String {
    format!(
        r"{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+"
    )
}

/// GPT-4o's scheme. A word ends where small letters turn to capitals, and keeps its contraction.
fn gpt4o() -> String {
    let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    // The scheme ignores case here, and the long s is an s.
    let word = |letters: String| format!(r"[^\r\n\p{{L}}\p{{N}}]?{letters}(?:{CONTRACTION}|'ſ)?");
    let words = [format!("{upper}*{lower}+"), format!("{upper}+{lower}*")].map(word).join("|");
    words + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
}

/// One of the schemes that `tokenizer.ggml.pre` names.
pub(super) struct Splitter {
    /// Pattern 0 is the scheme's words. Pattern 1 is any other run of white space.
    words: Regex,
    /// What is cut out before those patterns apply, to it and to the text around it.
    isolated: Option<Regex>,
    /// A word that is in the vocabulary is that token, whatever merges would make of it.
    pub looks_up_words: bool,
}

impl Splitter {
    pub const NAMES: &str =
        "qwen2, qwen35, gpt-4o, deepseek-v3, joyai-llm, glm4, gpt-2, refact, starcoder, smollm, olmo, dbrx";

    pub fn named(name: &str) -> Option<Self> {
        let (words, isolated) = match name {
            "qwen2" | "deepseek-r1-qwen" => (gpt4(r"\p{L}", 1), None),
            "qwen35" => (gpt4(r"\p{L}\p{M}", 1), None),
            "dbrx" | "glm4" | "glm5" => (gpt4(r"\p{L}", 3), None),
            "gpt-4o" => (gpt4o(), None),
            "deepseek-v3" | "joyai-llm" => (DEEPSEEK.to_owned(), Some(DEEPSEEK_ISOLATED)),
            "gpt-2" | "olmo" => (GPT2.to_owned(), None),
            "refact" | "starcoder" | "smollm" => (GPT2.to_owned(), Some(r"\p{N}")),
            _ => return None,
        };
        let compile = |patterns: &[&str]| Regex::new_many(patterns).expect("the patterns above are valid");
        Some(Self {
            words: compile(&[&words, r"\s+"]),
            isolated: isolated.map(|pattern| compile(&[pattern])),
            looks_up_words: matches!(name, "glm4" | "glm5"),
        })
    }

    /// Calls `each` with words that add up to `text`.
    pub fn split<'t>(&self, text: &'t str, mut each: impl FnMut(&'t str)) {
        let mut start = 0;
        for found in self.isolated.iter().flat_map(|isolated| isolated.find_iter(text)) {
            self.split_by_patterns(&text[start..found.start()], &mut each);
            self.split_by_patterns(&text[found.range()], &mut each);
            start = found.end();
        }
        self.split_by_patterns(&text[start..], &mut each);
    }

    fn split_by_patterns<'t>(&self, mut text: &'t str, each: &mut impl FnMut(&'t str)) {
        while !text.is_empty() {
            let end = self.word_end(text);
            each(&text[..end]);
            text = &text[end..];
        }
    }

    fn word_end(&self, text: &str) -> usize {
        let Some(found) = self.words.search_half(&Input::new(text).anchored(Anchored::Yes)) else {
            // What lies between two words is one, too.
            return self.words.find(text).map_or(text.len(), |next| next.start());
        };
        let end = found.offset();
        // The schemes say `\s+(?!\S)`: a run leaves its last character to the word that follows.
        if found.pattern().as_usize() == 1 && end < text.len() {
            return Some(text.floor_char_boundary(end - 1)).filter(|&last| last > 0).unwrap_or(end);
        }
        end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(scheme: &str, text: &str) -> String {
        let mut words = Vec::new();
        Splitter::named(scheme).unwrap().split(text, |word| words.push(word));
        words.join("|")
    }

    #[test]
    fn schemes_differ_on_digits_case_newlines_and_marks() {
        let text = "I'M  1234;\n\n  xe\u{301}y ";
        assert_eq!(words("qwen2", text), "I|'M| | |1|2|3|4|;\n\n| | xe|\u{301}y| ");
        assert_eq!(words("qwen35", text), "I|'M| | |1|2|3|4|;\n\n| | xe\u{301}y| ");
        assert_eq!(words("dbrx", text), "I|'M| | |123|4|;\n\n| | xe|\u{301}y| ");
        assert_eq!(words("gpt-4o", text), "I'M| | |123|4|;\n\n| | xe\u{301}y| ");
        assert_eq!(words("gpt-4o", "getHTTPÉté's éÉ;\n//a"), "get|HTTPÉté's| é|É|;\n//|a");
        assert_eq!(words("joyai-llm", text), "I|'M|  |123|4|;\n\n| | xe\u{301}y| ");
        assert_eq!(words("joyai-llm", "a.b 漢の・字é\0\0\0c\0"), "a|.b| |漢の|・|字|é|\0\0|\0c|\0");
        assert_eq!(words("gpt-2", text), "I|'|M| | 1234|;|\n\n | xe|\u{301}|y| ");
        assert_eq!(words("refact", text), "I|'|M|  |1|2|3|4|;|\n\n | xe|\u{301}|y| ");
    }
}
