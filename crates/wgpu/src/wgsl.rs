//! WGSL text with constants in front, and the repetitions of `common.wgsl` written out.

use std::fmt::Write;

/// The constants of one kernel.
#[derive(Clone, Default, PartialEq)]
pub struct Constants {
    text: String,
    integers: Vec<(&'static str, usize)>,
    words: Vec<(&'static str, &'static str)>,
}

impl Constants {
    pub fn integers(&mut self, values: &[(&'static str, usize)]) {
        self.integers.extend(values);
        values.iter().for_each(|(name, value)| _ = writeln!(self.text, "const {name} = {value}u;"));
    }

    pub fn floats(&mut self, values: &[(&str, f32)]) {
        values.iter().for_each(|(name, value)| _ = writeln!(self.text, "const {name} = {value:e}f;"));
    }

    pub fn flags(&mut self, values: &[(&str, bool)]) {
        values.iter().for_each(|(name, value)| _ = writeln!(self.text, "const {name} = {value};"));
    }

    /// Names that stand for functions, which WGSL has no constants for.
    pub fn words(&mut self, values: &[(&'static str, &'static str)]) {
        self.words.extend(values);
    }

    /// The constants and then `body`. Written-out repetitions keep arrays in a GPU's registers, but take a software one
    /// long to compile, so without `unrolled` they become loops.
    pub fn source(&self, body: &str, unrolled: bool) -> String {
        let body = self.words.iter().fold(body.to_owned(), |body, (name, word)| body.replace(name, word));
        let text = self.text.clone() + &self.expand(&Vec::from_iter(body.lines()), unrolled);
        // A step of 1 that the driver cannot see keeps it from unrolling loops of its own accord.
        if unrolled { text } else { text.replace("++) {", " += 1u + (args.count >> 31u)) {") }
    }

    /// Numbers and constants with `*` and `/` between them, from left to right. Division rounds up.
    pub fn evaluate(&self, count: &str) -> usize {
        let named = |name| self.integers.iter().find(|constant| constant.0 == name).expect("it is a constant").1;
        let mut operands = count.split(['*', '/']).map(|word| word.parse().unwrap_or_else(|_| named(word)));
        let first = operands.next().expect("there is a count");
        let apply = |left: usize, (sign, right)| if sign == "*" { left * right } else { left.div_ceil(right) };
        count.matches(['*', '/']).zip(operands).fold(first, apply)
    }

    fn expand(&self, mut lines: &[&str], unrolled: bool) -> String {
        let mut text = String::new();
        while let Some((&line, rest)) = lines.split_first() {
            lines = rest;
            let (indent, statement) = line.split_at(line.len() - line.trim_start().len());
            let Some((count, tail)) = statement.strip_prefix("@each ").and_then(|each| each.split_once(' ')) else {
                text += line;
                text.push('\n');
                continue;
            };
            let (name, body) = match tail.strip_prefix("as ").and_then(|header| header.strip_suffix(" {")) {
                Some(name) => {
                    let end = rest.iter().position(|line| line.strip_prefix(indent) == Some("}")).expect("it ends");
                    lines = &rest[end + 1..];
                    (name, self.expand(&rest[..end], unrolled))
                }
                None => ("each", tail.replace('$', "each")),
            };
            let count = self.evaluate(count);
            if unrolled || count == 1 {
                (0..count).for_each(|i| _ = writeln!(text, "{{ let {name} = {i}u; {body} }}"));
            } else {
                _ = writeln!(text, "for (var {name} = 0u; {name} < {count}u; {name}++) {{ {body} }}");
            }
        }
        text
    }
}
