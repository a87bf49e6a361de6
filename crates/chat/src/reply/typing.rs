//! Gives a call's arguments the types that their tool's schema asks for.

use serde_json::{Map, Value};

use super::literal;
use crate::schema::{Alternative, Object, Schema};

/// How the model wrote the values.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Written {
    /// Each has a type, and is changed only if the schema does not allow it.
    Json,
    /// All are text, with no quotes to tell a string from a number.
    Bare,
}

/// Where the arguments may take several forms, they are read as the one that they fit best.
pub(super) fn typed(arguments: &Map<String, Value>, written: Written, parameters: &Value) -> Map<String, Value> {
    let schema = Schema::new(parameters);
    let readings = schema.arguments().into_iter().map(|object| read_as(arguments, written, &object, &schema));
    readings.min_by_key(|&(_, misfits)| misfits).map_or_else(|| arguments.clone(), |(reading, _)| reading)
}

/// The arguments, and how many of them are wrong or missing.
fn read_as<'s>(
    arguments: &Map<String, Value>,
    written: Written,
    object: &Object<'s>,
    schema: &Schema<'s>,
) -> (Map<String, Value>, usize) {
    let mut misfits = object.members.iter().filter(|one| one.required && !arguments.contains_key(one.key)).count();
    let mut reading = Map::new();
    for (key, value) in arguments {
        let member = object.members.iter().find(|member| member.key == key);
        let schemas = member.map(|member| &member.schemas).or(object.others.as_ref());
        let shapes = schema.shapes(schemas.map_or(&[], Vec::as_slice));
        let fits = |value: &Value| shapes.iter().any(|shape| shape.admits(value));
        let mut value = retyped(value, written, &shapes).unwrap_or_else(|| value.clone());
        misfits += usize::from(schemas.is_none() || !fits(&value));
        if !fits(&value) && is_blank(&value) {
            if !member.is_some_and(|member| member.required) {
                continue;
            }
            if fits(&Value::Null) {
                value = Value::Null;
            }
        }
        reading.insert(key.clone(), value);
    }
    (reading, misfits)
}

/// How models say that they have no value to give.
fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_str().is_some_and(|text| matches!(literal::constant(text.trim()), "" | "null"))
}

/// What a string stands for, unless that is itself.
fn retyped(value: &Value, written: Written, shapes: &[Alternative]) -> Option<Value> {
    let text = value.as_str()?.trim();
    let fits = |value: &Value| shapes.iter().any(|shape| shape.admits(value));
    if fits(value) {
        let listed = shapes.iter().any(|shape| shape.is_listed() && shape.admits(value));
        let json = serde_json::from_str::<Value>(literal::constant(text)).ok();
        return json.filter(|parsed| written == Written::Bare && !listed && !parsed.is_string() && fits(parsed));
    }
    let of_its_type = |parsed: &Value| {
        shapes.iter().any(|shape| shape.allows_type_of(parsed) && !shape.allows("string") || shape.admits(parsed))
    };
    literal::whole(text).filter(of_its_type)
}
