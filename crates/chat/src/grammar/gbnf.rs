//! Translates GBNF, the grammar notation of llama.cpp, into Lark.
//!
//! llguidance has such a converter only in Python. Its lexer is also greedy, where GBNF has none, so no rule here
//! becomes a terminal of several characters, unless the whole grammar does.

use foldhash::HashMap;

use super::lark::{Lark, literal, one_of, repeated};
use crate::Tokenizer;

/// Of groups and rules inside each other. Deeper ones would overflow the compiler's stack.
const MAX_DEPTH: usize = 128;

enum Node<'g> {
    Text(String),
    /// A pattern of one character.
    Class(String),
    /// Tokens, in Lark.
    Tokens(String),
    Rule(&'g str),
    /// Alternatives, each a sequence.
    Group(Vec<Vec<Node<'g>>>),
    Repeat(Box<Node<'g>>, u64, Option<u64>),
}

/// Adds a grammar's rules, and gives its root.
pub(super) fn translate(source: &str, tokenizer: &Tokenizer, lark: &mut Lark) -> Result<String, String> {
    let mut parser = Parser { rest: source, tokenizer };
    let rules = parser.rules().map_err(|expected| {
        let line = 1 + source[..source.len() - parser.rest.len()].matches('\n').count();
        format!("expected {expected} on line {line}")
    })?;
    let write = |lark: &mut Lark, as_terminal| {
        let mut writer = Writer { rules: &rules, lark, as_terminal, names: HashMap::default(), is_regular: true };
        writer.write(&Node::Rule("root"), 0).map(|root| (root, writer.is_regular))
    };
    // One terminal is many times faster than rules.
    let (_, is_regular) = write(&mut Lark::default(), false)?;
    Ok(write(lark, is_regular)?.0)
}

struct Writer<'w> {
    rules: &'w HashMap<&'w str, Node<'w>>,
    lark: &'w mut Lark,
    as_terminal: bool,
    /// Each rule's name in Lark, and whether it has been written whole.
    names: HashMap<&'w str, (String, bool)>,
    /// No rule so far is recursive, or names a token.
    is_regular: bool,
}

impl<'w> Writer<'w> {
    fn write(&mut self, node: &Node<'w>, depth: usize) -> Result<String, String> {
        if depth > MAX_DEPTH {
            return Err(format!("its rules are nested more than {MAX_DEPTH} deep"));
        }
        let kind = if self.as_terminal { "PART" } else { "part" };
        Ok(match node {
            Node::Text(text) if self.as_terminal || text.is_empty() => literal(text),
            Node::Text(text) => text.chars().map(|letter| literal(&letter.to_string()) + " ").collect(),
            Node::Class(class) => format!("/{class}/"),
            Node::Tokens(tokens) => {
                self.is_regular = false;
                tokens.clone()
            }
            Node::Rule(rule) => {
                if let Some((name, whole)) = self.names.get(rule) {
                    self.is_regular &= whole;
                    return Ok(name.clone());
                }
                let body = self.rules.get(rule).ok_or_else(|| format!("it has no rule named {rule:?}"))?;
                let name = self.lark.name(kind);
                self.names.insert(rule, (name.clone(), false));
                let body = self.write(body, depth)?;
                self.lark.add(&name, &body);
                self.names.insert(rule, (name.clone(), true));
                name
            }
            Node::Group(choices) => {
                let mut sequence = |nodes: &Vec<Node<'w>>| {
                    let parts = nodes.iter().map(|node| self.write(node, depth + 1)).collect::<Result<Vec<_>, _>>()?;
                    Ok(if parts.is_empty() { literal("") } else { parts.join(" ") })
                };
                let choices = choices.iter().map(&mut sequence).collect::<Result<Vec<_>, String>>()?;
                self.lark.define(kind, &one_of(choices))
            }
            Node::Repeat(node, least, most) => {
                let once = self.write(node, depth + 1)?;
                self.lark.define(kind, &repeated(&once, *least, *most))
            }
        })
    }
}

/// Its errors say what was expected at `rest`.
struct Parser<'g> {
    rest: &'g str,
    tokenizer: &'g Tokenizer,
}

type Parsed<T> = Result<T, &'static str>;

impl<'g> Parser<'g> {
    fn rules(&mut self) -> Parsed<HashMap<&'g str, Node<'g>>> {
        let mut rules = HashMap::default();
        loop {
            self.skip(true);
            if self.rest.is_empty() {
                return Ok(rules);
            }
            let name = self.name().ok_or("a rule's name")?;
            self.skip(false);
            self.expect("::=")?;
            rules.insert(name, self.group(0)?);
            if !self.rest.is_empty() && !self.rest.starts_with(['\r', '\n']) {
                return Err("the end of the rule");
            }
        }
    }

    /// Outside parentheses a line ends the rule, unless it ends with `::=` or `|`.
    fn group(&mut self, depth: usize) -> Parsed<Node<'g>> {
        let mut choices = Vec::new();
        while choices.is_empty() || self.eat("|") {
            self.skip(true);
            let mut sequence = Vec::new();
            while let Some(mut node) = self.atom(depth)? {
                for nesting in depth.. {
                    self.skip(depth > 0);
                    let Some((least, most)) = self.repetition()? else { break };
                    if nesting == MAX_DEPTH {
                        return Err("less nesting");
                    }
                    node = Node::Repeat(Box::new(node), least, most);
                }
                sequence.push(node);
            }
            choices.push(sequence);
        }
        Ok(Node::Group(choices))
    }

    fn atom(&mut self, depth: usize) -> Parsed<Option<Node<'g>>> {
        Ok(Some(if self.eat("\"") {
            let mut text = String::new();
            while !self.eat("\"") {
                text.push(self.letter()?);
            }
            Node::Text(text)
        } else if self.eat("[") {
            Node::Class(self.class()?)
        } else if self.eat(".") {
            Node::Class("(?s:.)".into())
        } else if self.eat("(") {
            let group = if depth < MAX_DEPTH { self.group(depth + 1)? } else { return Err("less nesting") };
            self.expect(")")?;
            group
        } else if self.rest.starts_with(['<', '!']) {
            Node::Tokens(self.tokens()?)
        } else {
            return Ok(self.name().map(Node::Rule));
        }))
    }

    fn class(&mut self) -> Parsed<String> {
        let (negated, mut ranges) = (self.eat("^"), String::new());
        while !self.eat("]") {
            let first = self.letter()?;
            let last = if !self.rest.starts_with("-]") && self.eat("-") { self.letter()? } else { first };
            ranges += &format!(r"\x{{{:x}}}-\x{{{:x}}}", first as u32, last as u32);
        }
        match (negated, ranges.is_empty()) {
            (true, true) => Ok("(?s:.)".into()),
            (false, true) => Err("a character in the class"),
            _ => Ok(format!("[{}{ranges}]", if negated { "^" } else { "" })),
        }
    }

    fn tokens(&mut self) -> Parsed<String> {
        let negation = if self.eat("!") { "^" } else { "" };
        let ids = if self.eat("<[") {
            let ids = self.take(|letter| letter.is_ascii_digit() || ",-".contains(letter));
            self.expect("]>")?;
            ids.to_owned()
        } else {
            let (spelling, rest) = self.rest.split_at(self.rest.find('>').ok_or(">")? + 1);
            let [token] = self.tokenizer.encode(spelling)[..] else { return Err("the spelling of one token") };
            self.rest = rest;
            token.to_string()
        };
        Ok(format!("<[{negation}{ids}]>"))
    }

    fn repetition(&mut self) -> Parsed<Option<(u64, Option<u64>)>> {
        let signs = [("*", (0, None)), ("+", (1, None)), ("?", (0, Some(1)))];
        if let Some((_, bounds)) = signs.into_iter().find(|(sign, _)| self.eat(sign)) {
            return Ok(Some(bounds));
        }
        if !self.eat("{") {
            return Ok(None);
        }
        let least = self.number().ok_or("a number")?;
        let most = if self.eat(",") { self.number() } else { Some(least) };
        self.expect("}")?;
        if most.is_some_and(|most| most < least) { Err("the smaller bound first") } else { Ok(Some((least, most))) }
    }

    fn number(&mut self) -> Option<u64> {
        self.skip(true);
        let digits = self.take(|letter| letter.is_ascii_digit());
        self.skip(true);
        digits.parse().ok()
    }

    /// A character of a string or a class.
    fn letter(&mut self) -> Parsed<char> {
        let escaped = self.eat("\\");
        let letter = self.rest.chars().next().ok_or("a closing quote or bracket")?;
        self.rest = &self.rest[letter.len_utf8()..];
        let digits = match letter {
            _ if !escaped => return Ok(letter),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            _ => return letter.is_ascii_punctuation().then_some(letter).ok_or("a known escape"),
        };
        let code = self.rest.get(..digits).and_then(|code| u32::from_str_radix(code, 16).ok());
        let letter = code.and_then(char::from_u32).ok_or("a character's code in hexadecimal")?;
        self.rest = &self.rest[digits..];
        Ok(letter)
    }

    fn name(&mut self) -> Option<&'g str> {
        Some(self.take(|letter| letter.is_ascii_alphanumeric() || "-_".contains(letter)))
            .filter(|name| !name.is_empty())
    }

    /// Skips spaces and comments.
    fn skip(&mut self, and_lines: bool) {
        loop {
            self.take(|letter| " \t".contains(letter) || and_lines && "\r\n".contains(letter));
            if !self.eat("#") {
                return;
            }
            self.take(|letter| !"\r\n".contains(letter));
        }
    }

    fn take(&mut self, wanted: impl Fn(char) -> bool) -> &'g str {
        let taken;
        (taken, self.rest) = self.rest.split_at(self.rest.find(|letter| !wanted(letter)).unwrap_or(self.rest.len()));
        taken
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, text: &'static str) -> Parsed<()> {
        self.eat(text).then_some(()).ok_or(text)
    }
}
