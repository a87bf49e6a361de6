//! Random schemas of the kinds that zod, pydantic and MCP servers write, each with a value that fits.

use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{RngExt, SeedableRng};
use serde_json::{Map, Value, json};

const KEYS: [&str; 18] = [
    "path",
    "offset",
    "limit",
    "-i",
    "a",
    "a>b",
    "file name",
    "$filter",
    "naïve漢",
    "type",
    "properties",
    "required",
    "x[0]",
    "\"q\"",
    "a/b~c",
    "description",
    "back\\slash",
    "name",
];
/// A bare string in the XML dialect can be told from JSON only by its schema, so these look like none.
const WORDS: [&str; 8] = [
    "a.txt",
    "two\nlines\n",
    "  padded\t",
    "é漢🦀 \"quoted\" \\ }]",
    "<b>x</b> &amp; <think>",
    "  <parameter>1</parameter>\n</function>\nmore",
    "see </tool_call> and <tool_call>",
    "\n",
];
const LOOKALIKES: [&str; 7] = ["", "007", "12", "None", "true", "['x']", "{\"a\": 1}"];

pub struct Generator {
    pub random: StdRng,
    definitions: Map<String, Value>,
    /// Where definitions are kept, which differs between drafts.
    section: &'static str,
}

type Example = (Value, Value);

impl Generator {
    pub fn new(seed: u64) -> Self {
        let section = if seed.is_multiple_of(3) { "definitions" } else { "$defs" };
        Self { random: StdRng::seed_from_u64(seed), definitions: Map::new(), section }
    }

    /// A tool's parameters, and arguments for it.
    pub fn tool(&mut self) -> Example {
        let (mut schema, value) = match self.random.random_range(0..12) {
            0 => self.pick(
                &[Value::Null, json!({}), json!({"type": "object", "properties": {}})].map(|none| (none, json!({}))),
            ),
            1 => self.tagged_union(2),
            2 => self.intersection(2),
            3 => {
                let object = self.object(2);
                self.referred(object)
            }
            4 => self.record(1),
            5 => (
                json!({"type": "object", "properties": {"n": {"type": "integer"}, "next": {"$ref": "#"}}}),
                json!({"next": {"next": {}, "n": 2}, "n": 1}),
            ),
            _ => self.object(2),
        };
        if !self.definitions.is_empty() {
            schema[self.section] = std::mem::take(&mut self.definitions).into();
        }
        if schema.is_object() && self.random.random() {
            let drafts = ["http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema"];
            schema["$schema"] = self.pick(&drafts).into();
        }
        (schema, value)
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.random).unwrap().clone()
    }

    fn value(&mut self, depth: u32) -> Example {
        let (mut schema, value) = match self.random.random_range(0..if depth == 0 { 8 } else { 20 }) {
            0 => (json!({"type": "string"}), self.pick(&[&WORDS[..], &LOOKALIKES].concat()).into()),
            1..7 => self.scalar(),
            7 => {
                let (mut schema, value) = self.scalar();
                let schema = match schema["type"].as_str().filter(|_| schema.get("enum").is_none()) {
                    Some(kind) if self.random.random() => {
                        schema["type"] = json!([kind, "null"]);
                        schema
                    }
                    _ => json!({"anyOf": [schema, {"type": "null"}], "default": null}),
                };
                (schema, self.pick(&[value, Value::Null]))
            }
            8 | 9 => self.object(depth - 1),
            10 | 11 => {
                let ((items, item), count) = (self.value(depth - 1), self.random.random_range(0..3));
                let mut schema = json!({"type": "array", "items": items});
                if self.random.random() {
                    (schema["minItems"], schema["maxItems"]) = (count.into(), self.pick(&[count, 100]).into());
                    schema["uniqueItems"] = (count < 2).into();
                }
                (schema, vec![item; count].into())
            }
            12 => {
                let [(first, a), (second, b)] = [self.scalar(), self.value(depth - 1)];
                let keyword = self.pick(&["items", "prefixItems"]);
                (json!({"type": "array", keyword: [first, second], "minItems": 2, "maxItems": 2}), json!([a, b]))
            }
            13 => {
                let inner = self.value(depth - 1);
                self.referred(inner)
            }
            14 => {
                let (choices, keyword) =
                    ([self.scalar(), self.scalar(), self.object(0)], self.pick(&["anyOf", "oneOf"]));
                (json!({keyword: choices.clone().map(|(schema, _)| schema)}), self.pick(&choices).1)
            }
            15 => self.tagged_union(depth - 1),
            16 => self.intersection(depth - 1),
            17 => self.record(depth - 1),
            18 => {
                let ((label, value), target) =
                    (self.scalar(), json!({"$ref": format!("#/{}/Node{}", self.section, self.definitions.len())}));
                let properties = json!({"label": label, "children": {"type": "array", "items": target}});
                let node = json!({"type": "object", "properties": properties, "required": ["label"]});
                let name = target["$ref"].as_str().unwrap().rsplit('/').next().unwrap();
                self.definitions.insert(name.into(), node);
                (target, json!({"children": [{"children": [{"label": value}], "label": value}], "label": value}))
            }
            _ => (self.pick(&[json!({}), json!(true)]), self.pick(&[json!("word"), json!(1.5), json!({"z": [null]})])),
        };
        if schema.is_object() && self.random.random_bool(0.3) {
            (schema["description"], schema["title"], schema["default"]) =
                ("What it is.".into(), "It".into(), value.clone());
        }
        (schema, value)
    }

    fn scalar(&mut self) -> Example {
        let word = self.pick(&WORDS);
        let string = |keyword: &str, rule: &str, value: &str| (json!({"type": "string", keyword: rule}), json!(value));
        let safe = (1u64 << 53) - 1;
        self.pick(&[
            (json!({"type": "string"}), json!(word)),
            (json!({"type": "string", "minLength": 1}), json!(word)),
            (json!({"type": "string", "maxLength": 100}), json!(word)),
            (json!({"type": "string", "minLength": 1, "maxLength": 65536}), json!(word)),
            (json!({"type": "string", "pattern": "^[\\w.-]+$", "maxLength": 64}), json!("my-file_1.txt")),
            (json!({"type": "string", "format": "email", "pattern": "^(?!\\.)[a-z.]+@[a-z.]+$"}), json!("a.b@c.de")),
            string("pattern", "^\\d{4}-\\d{2}$|^now$", "2027-01"),
            string("pattern", "^\\d{4}-\\d{2}$|^now$", "now"),
            string("pattern", "\\.(png|jpe?g)$", "a/b.jpg"),
            string("pattern", "^https?:\\/\\/", "https://a.example/b"),
            string("pattern", "^(a+)-\\1\\b[^]*$", "aa-aa"),
            string("pattern", "^\\p{L}+$", "Straße"),
            string("pattern", "", "anything"),
            string("format", "date-time", "2027-01-02T03:04:05Z"),
            string("format", "uuid", "123e4567-e89b-12d3-a456-426614174000"),
            string("format", "uri", "https://a.example/b?c=d"),
            string("format", "file-path", "/tmp/a b"),
            (json!({"type": "string", "enum": ["low", "lower", "a b\n\"c\""]}), json!("lower")),
            (json!({"enum": ["1", 2, null, [3]]}), json!("1")),
            (json!({"enum": ["1", 2, null, [3]]}), json!([3])),
            (json!({"type": "integer", "enum": [10, 100]}), json!(10)),
            (json!({"const": "fixed"}), json!("fixed")),
            (json!({"type": "boolean"}), json!(true)),
            (json!({"type": "boolean", "const": false}), json!(false)),
            (json!({"type": "integer"}), json!(-40)),
            (json!({"type": "integer", "minimum": -(safe as i64), "maximum": safe}), json!(safe)),
            (json!({"type": "integer", "format": "uint64", "minimum": 0, "maximum": u64::MAX}), json!(u64::MAX)),
            (json!({"type": "integer", "exclusiveMinimum": 0, "multipleOf": 5}), json!(25)),
            (json!({"type": "number"}), json!(1e-7)),
            (json!({"type": "number", "minimum": 0, "exclusiveMaximum": 1}), json!(0.25)),
            (json!({"type": "number", "minimum": -f64::MAX, "maximum": f64::MAX}), json!(3)),
            (json!({"type": "number", "minimum": 0, "exclusiveMinimum": true, "multipleOf": 0.01}), json!(9.99)),
            (json!({"type": ["string", "number", "boolean"]}), json!(4.5)),
            (json!({"type": "string", "nullable": true}), Value::Null),
        ])
    }

    fn object(&mut self, depth: u32) -> Example {
        let count = self.random.random_range(1..6);
        let keys: Vec<_> = KEYS.sample(&mut self.random, count).copied().collect();
        let (mut schema, value) = self.object_of(&keys, depth);
        if self.random.random() {
            schema["additionalProperties"] = self.pick(&[false, false, true]).into();
        }
        (schema, value)
    }

    fn object_of(&mut self, keys: &[&str], depth: u32) -> Example {
        let (mut properties, mut required, mut given) = (Map::new(), Vec::new(), Vec::new());
        for &key in keys {
            let (schema, value) = self.value(depth);
            properties.insert(key.into(), schema);
            let kind = self.random.random_range(0..4);
            required.extend((kind < 2).then_some(key));
            given.extend((kind < 3).then_some((key, value)));
        }
        given.shuffle(&mut self.random);
        (json!({"type": "object", "properties": properties, "required": required}), given.into_iter().collect())
    }

    fn record(&mut self, depth: u32) -> Example {
        let (values, value) = self.value(depth);
        let schema = json!({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": values});
        (schema, json!({"some key": value, "é": value}))
    }

    /// Objects that share keys of different types, told apart by one that comes last.
    fn tagged_union(&mut self, depth: u32) -> Example {
        let choices = ["read", "write", "list"].map(|tag| {
            let (mut schema, mut value) = self.object_of(&[tag, "path"], depth);
            (schema["properties"]["kind"], value["kind"]) = (json!({"type": "string", "const": tag}), tag.into());
            schema["required"].as_array_mut().unwrap().push("kind".into());
            if self.random.random() { self.referred((schema, value)) } else { (schema, value) }
        });
        let schemas = choices.clone().map(|(schema, _)| schema);
        (
            json!({self.pick(&["oneOf", "anyOf"]): schemas, "discriminator": {"propertyName": "kind"}}),
            self.pick(&choices).1,
        )
    }

    fn intersection(&mut self, depth: u32) -> Example {
        let (base, (more, mut value)) = (self.object_of(&KEYS[..2], depth), self.object_of(&KEYS[2..4], depth));
        let (base, first) = self.referred(base);
        value.as_object_mut().unwrap().extend(first.as_object().unwrap().clone());
        (json!({"allOf": [base, more]}), value)
    }

    fn referred(&mut self, (schema, value): Example) -> Example {
        let count = self.definitions.len();
        let (name, escaped) = self.pick(&[("Model", "Model"), ("Page[a/b]", "Page%5Ba~1b%5D")]);
        self.definitions.insert(format!("{name}{count}"), schema);
        let reference = json!({"$ref": format!("#/{}/{escaped}{count}", self.section)});
        (if self.random.random() { json!({"allOf": [reference]}) } else { reference }, value)
    }
}
