//! The grammar of one tool's arguments.
//!
//! llguidance compiles JSON schemas itself, but holds properties to the schema's order, so that a model which writes
//! a later one first loses the earlier ones. Objects, and all that can hold one, are therefore written here.

use foldhash::HashMap;
use serde_json::{Map, Value, json};

use super::compiler::Compiler;
use super::lark::{ANYTHING, Lark, literal, one_of, repeated};
use crate::markup::{AS_JSON, AS_STRING, Tags};
use crate::schema::{Alternative, NUMBER_KEYWORDS, Object, STRING_KEYWORDS, Schema};

/// At most one space, since a model that may write more can go on doing so for ever.
pub(super) const COMMA: &str = "/, ?/";
const COLON: &str = "/: ?/";
const KEY: &str = r#"/"([^"\\\x00-\x1F]|\\["\\\/bfnrt]|\\u[0-9a-cA-C][0-9a-fA-F]{3})*"/"#;

/// A value may be any JSON where it is nested deeper than this, which would overflow the compiler's stack.
const MAX_DEPTH: usize = 24;
/// So may the items of a longer tuple.
const MAX_TUPLE: usize = 32;

pub(super) struct Arguments<'a> {
    lark: &'a mut Lark,
    compiler: &'a Compiler,
    tags: &'a Tags,
    schema: Schema<'a>,
    /// The rule of each shape, which also ends recursion.
    shapes: HashMap<Vec<*const Value>, String>,
    /// The rule of each JSON scalar or bare string by its definition; none if that does not compile.
    leaves: HashMap<String, Option<String>>,
    /// The same for the choices that parameters have in common.
    shared: HashMap<String, String>,
    depth: usize,
    /// Values may be any JSON once the grammar has this many bytes.
    max_bytes: usize,
}

impl<'a> Arguments<'a> {
    pub fn new(lark: &'a mut Lark, compiler: &'a Compiler, tags: &'a Tags, parameters: &'a Value) -> Self {
        // Nested unions can make a grammar of any size from a small schema.
        let max_bytes = lark.bytes() + (16 << 10) + 8 * parameters.to_string().len();
        let (shapes, leaves, shared) = Default::default();
        Self { lark, compiler, tags, schema: Schema::new(parameters), shapes, leaves, shared, depth: 0, max_bytes }
    }

    /// One JSON object.
    pub fn json(mut self) -> String {
        one_of(self.forms().iter().map(|object| self.object(object)))
    }

    /// Tagged parameters, and the tag that ends the function.
    pub fn xml(mut self) -> String {
        let (objects, tags) = (self.forms(), self.tags);
        // A terminal of its own, or the lexer would follow every key through each of its bytes.
        let before_key = literal(tags.key);
        let (after_key, unlisted) = match tags.is_typed() {
            true => (format!("{} ", tags.key_end), r#"/[^<>"\n]+/"#),
            false => ([tags.key_end, tags.value[0], tags.padding].concat(), r"/[^<>\n]+/"),
        };
        // The lexer cannot follow a bare string and JSON at once, so a parameter that may be either takes any text.
        let mut kinds: HashMap<_, (bool, bool)> = HashMap::default();
        for member in objects.iter().flat_map(|object| &object.members) {
            let (found, kinds) = (self.kinds(&member.schemas), kinds.entry(member.key).or_default());
            *kinds = (kinds.0 || found.0, kinds.1 || found.1);
        }
        let mut form = |object: &Object<'a>| {
            let (items, required) = self.members(object, |this, key, schemas| {
                let value = this.tagged(schemas, kinds[key] == (true, true))?;
                Some(format!("{before_key} {} {value}", literal(&[key, &after_key].concat())))
            });
            let other = object.others.as_ref().and_then(|schemas| {
                let name = except(unlisted, object.members.iter().map(|member| literal(member.key)));
                let key = self.lark.define("KEY", &format!("{name} {}", literal(&after_key)));
                Some(format!("{before_key} {key} {}", self.tagged(schemas, self.kinds(schemas) == (true, true))?))
            });
            self.lark.any_order(&items, required, other, "", &literal(tags.function_end))
        };
        one_of(objects.iter().map(&mut form))
    }

    fn forms(&self) -> Vec<Object<'a>> {
        let objects = self.schema.arguments();
        let keys = objects.iter().flat_map(|object| &object.members).map(|member| member.key.len() + 32);
        let too_large = keys.sum::<usize>() > self.max_bytes;
        if too_large { vec![self.schema.object(&Alternative::default(), true)] } else { objects }
    }

    /// The members that can have a value, and how many of them are required.
    fn members(
        &mut self,
        object: &Object<'a>,
        write: impl Fn(&mut Self, &'a str, &[&'a Value]) -> Option<String>,
    ) -> (Vec<String>, usize) {
        let (mut items, mut required) = (Vec::new(), 0);
        for member in &object.members {
            let item = write(self, member.key, &member.schemas);
            required += usize::from(member.required && item.is_some());
            items.extend(item);
        }
        (items, required)
    }

    fn object(&mut self, object: &Object<'a>) -> String {
        let quoted = |key: &str| literal(&Value::from(key).to_string());
        let (items, required) = self
            .members(object, |this, key, schemas| Some(format!("{} {COLON} {}", quoted(key), this.value(schemas)?)));
        let other = object.others.as_ref().and_then(|schemas| {
            let key = self.lark.define("KEY", &except(KEY, object.members.iter().map(|member| quoted(member.key))));
            Some(format!("{key} {COLON} {}", self.value(schemas)?))
        });
        format!(r#""{{" {}"#, self.lark.any_order(&items, required, other, COMMA, r#""}""#))
    }

    /// JSON that fits all the schemas, if any can.
    fn value(&mut self, all: &[&'a Value]) -> Option<String> {
        let forms: Vec<_> = self.schema.shapes(all).iter().filter_map(|shape| self.shape(shape)).collect();
        (!forms.is_empty()).then(|| one_of(forms))
    }

    fn shape(&mut self, shape: &Alternative<'a>) -> Option<String> {
        let identity = shape.identity();
        if let Some(rule) = self.shapes.get(&identity) {
            return Some(rule.clone());
        }
        if identity.is_empty() || self.depth == MAX_DEPTH || self.lark.bytes() > self.max_bytes {
            return self.leaf(json!({}));
        }
        let (literals, types) = (shape.literals(), shape.types());
        if literals.as_ref().map_or(types.is_empty(), Vec::is_empty) {
            return None;
        }
        let rule = self.lark.name("value");
        self.shapes.insert(identity, rule.clone());
        self.depth += 1;
        let forms = match literals {
            Some(literals) => self.literals(&literals),
            None => one_of(types.into_iter().map(|kind| self.of_type(shape, kind))),
        };
        self.depth -= 1;
        self.lark.add(&rule, &forms);
        Some(rule)
    }

    fn literals(&mut self, values: &[&Value]) -> String {
        if values.iter().any(|value| value.is_array() || value.is_object()) {
            return self.first_leaf([json!({"enum": values}), json!({})]);
        }
        self.lark.define("LISTED", &one_of(values.iter().map(|value| literal(&value.to_string()))))
    }

    fn of_type(&mut self, shape: &Alternative<'a>, kind: &str) -> String {
        let keywords: &[_] = match kind {
            "object" => return self.object(&self.schema.object(shape, true)),
            "array" => return self.array(shape),
            "string" => &STRING_KEYWORDS,
            "integer" | "number" => &NUMBER_KEYWORDS,
            _ => &[],
        };
        // Bounds this large only name a type, such as `u64`, and llguidance would cut them down to its own.
        let in_range = |value: &&Value| value.as_f64().is_none_or(|bound| bound.abs() < i64::MAX as f64);
        // What cannot be enforced is dropped, starting with the last of the keywords.
        let with = |count: usize| {
            let mut parts = vec![Map::new()];
            for &keyword in &keywords[..count] {
                for (index, value) in shape.values(keyword).filter(in_range).enumerate() {
                    parts.resize_with(parts.len().max(index + 1), Map::new);
                    parts[index].insert(keyword.into(), value.clone());
                }
            }
            parts.iter_mut().for_each(|part| drop(part.insert("type".into(), kind.into())));
            json!({"allOf": parts})
        };
        self.first_leaf((0..=keywords.len()).rev().map(with))
    }

    fn array(&mut self, shape: &Alternative<'a>) -> String {
        let ((first, rest), (least, most)) = (shape.items(), shape.bounds("minItems", "maxItems"));
        let (first, rest) = if first.len() > MAX_TUPLE { (&[][..], Vec::new()) } else { (first, rest) };
        let first: Vec<_> = first.iter().map_while(|schema| self.value(&[schema])).collect();
        let (count, comma) = (first.len() as u64, format!(" {COMMA} "));
        let mut forms: Vec<_> =
            (least..=count.min(most.unwrap_or(count))).map(|length| first[..length as usize].join(&comma)).collect();
        if let Some(item) = self.value(&rest).filter(|_| most.is_none_or(|most| most > count)) {
            let more = (least.saturating_sub(count + 1), most.map(|most| most - count - 1));
            let more = repeated(&format!("{COMMA} {item}"), more.0, more.1);
            forms.push(format!("{} {more}", [&first[..], &[item]].concat().join(&comma)));
        }
        if forms.is_empty() {
            return self.first_leaf([json!({"type": "array"})]);
        }
        one_of(forms.iter().map(|items| format!(r#""[" {items} "]""#)))
    }

    /// The last schema must be one that compiles.
    fn first_leaf(&mut self, schemas: impl IntoIterator<Item = Value>) -> String {
        schemas.into_iter().find_map(|schema| self.leaf(schema)).expect("a type alone compiles")
    }

    fn leaf(&mut self, mut schema: Value) -> Option<String> {
        schema["x-guidance"] = json!({
            "item_separator": COMMA.trim_matches('/'),
            "key_separator": COLON.trim_matches('/'),
            "whitespace_flexible": false,
            "json_allow_general_unicode_escapes": true,
            "lenient": true,
        });
        self.checked(format!("%json {schema}"), |lark, definition| lark.define("json", definition))
    }

    fn checked(&mut self, definition: String, define: fn(&mut Lark, &str) -> String) -> Option<String> {
        let compile = |definition: &String| {
            let mut alone = Lark::default();
            let rule = define(&mut alone, definition);
            self.compiler.compiles(alone.finish(&rule)).then(|| define(self.lark, definition))
        };
        self.leaves.entry(definition).or_insert_with_key(compile).clone()
    }

    /// One rule for all that have this definition, which must compile.
    fn shared(&mut self, definition: String, define: fn(&mut Lark, &str) -> String) -> String {
        self.shared.entry(definition).or_insert_with_key(|definition| define(self.lark, definition)).clone()
    }

    /// Whether a bare value may be a string that is not listed, and whether it may be a number, a list or an object.
    fn kinds(&self, all: &[&'a Value]) -> (bool, bool) {
        let shapes = self.schema.shapes(all);
        let may_be = |kind| shapes.iter().any(|shape| shape.allows(kind) && !shape.is_listed());
        (may_be("string"), ["integer", "array", "object"].into_iter().any(may_be))
    }

    /// What follows a parameter's name. `any_text` applies where nothing there tells a string from JSON.
    fn tagged(&mut self, all: &[&'a Value], any_text: bool) -> Option<String> {
        if !self.tags.is_typed() {
            return if any_text { Some(self.text(&Alternative::default())) } else { self.bare(all, |_| true) };
        }
        let marked = |mark| {
            let value = self.bare(all, |is_string| is_string == (mark == AS_STRING))?;
            Some(format!("{} {value}", literal(mark)))
        };
        let forms: Vec<_> = [AS_STRING, AS_JSON].into_iter().filter_map(marked).collect();
        (!forms.is_empty()).then(|| self.shared(one_of(forms), |lark, forms| lark.define("marked", forms)))
    }

    /// A value and its closing tag. Strings are bare, and all else is JSON. `wanted` chooses among those two.
    fn bare(&mut self, all: &[&'a Value], wanted: impl Fn(bool) -> bool) -> Option<String> {
        if self.lark.bytes() > self.max_bytes {
            return Some(self.text(&Alternative::default()));
        }
        let closing = literal(&[self.tags.padding, self.tags.value_end, self.tags.gap].concat());
        let (mut forms, mut words) = (Vec::new(), Vec::new());
        for shape in self.schema.shapes(all) {
            let mut listed: Vec<Value> = shape.literals().into_iter().flatten().cloned().collect();
            for kind in shape.types().into_iter().filter(|&kind| !shape.is_listed() && wanted(kind == "string")) {
                match kind {
                    "null" => listed.push(Value::Null),
                    "boolean" => listed.extend([true.into(), false.into()]),
                    "string" => forms.push(self.text(&shape)),
                    _ => forms.push(format!("{} {closing}", self.of_type(&shape, kind))),
                }
            }
            for value in listed.into_iter().filter(|value| wanted(value.is_string())) {
                // Some templates show the constants as Python prints them, so models write them that way too.
                match value {
                    Value::Null => words.extend(["null", "None"].map(literal)),
                    Value::Bool(true) => words.extend(["true", "True"].map(literal)),
                    Value::Bool(false) => words.extend(["false", "False"].map(literal)),
                    Value::String(text) => words.push(literal(&text)),
                    Value::Number(number) => words.push(literal(&number.to_string())),
                    _ => forms.push(format!("{} {closing}", self.literals(&[&value]))),
                }
            }
        }
        if !words.is_empty() {
            forms.push(self.shared(format!("{} {closing}", one_of(words)), Lark::shortest));
        }
        (!forms.is_empty()).then(|| one_of(forms))
    }

    /// A bare string of a shape's length and pattern, and its closing tag.
    fn text(&mut self, shape: &Alternative) -> String {
        let (least, most) = shape.bounds("minLength", "maxLength");
        let (length, padding) = (repeated("/(?s:.)/", least, most), literal(self.tags.padding));
        let closing = literal(&[self.tags.value_end, self.tags.gap].concat());
        let matching = shape.values("pattern").find_map(Value::as_str).map(|pattern| match (least, most) {
            (0, None) => format!("{} {padding} {closing}", containing(pattern)),
            _ => format!("({} & {length}) {padding} {closing}", containing(pattern)),
        });
        // An empty string may be written with no line at all.
        let counted = format!("({length} {padding}){} {closing}", if least == 0 { "?" } else { "" });
        let mut definitions = matching.into_iter().chain([counted, format!("{ANYTHING} {padding} {closing}")]);
        definitions.find_map(|definition| self.checked(definition, Lark::shortest)).expect("any text compiles")
    }
}

fn except(terminal: &str, taken: impl ExactSizeIterator<Item = String>) -> String {
    if taken.len() == 0 { terminal.into() } else { format!("({terminal} & ~{})", one_of(taken)) }
}

/// The strings in which a schema's pattern finds a match. Lark's own patterns must match a whole terminal.
fn containing(pattern: &str) -> String {
    let (mut escaped, mut in_class, mut depth) = (false, false, 0);
    let ends_branch = |letter: char| {
        match letter {
            _ if std::mem::take(&mut escaped) => {}
            '\\' => escaped = true,
            '[' | ']' => in_class = letter == '[',
            '(' if !in_class => depth += 1,
            ')' if !in_class => depth -= 1,
            _ => return letter == '|' && !in_class && depth == 0,
        }
        false
    };
    one_of(pattern.split(ends_branch).map(|branch| {
        let before = if branch.starts_with('^') { "" } else { ANYTHING };
        let after = if branch.ends_with('$') && !branch.ends_with("\\$") { "" } else { ANYTHING };
        format!("{before} /({})/ {after}", llguidance::regex_to_lark(branch, "dw"))
    }))
}
