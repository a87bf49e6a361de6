//! Reads a call of the XML dialect. It only looks like XML: nothing in a value is escaped.

use serde_json::{Map, Value};

use super::literal::Miss;
use crate::markup::{CALL, CALL_END, FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END};
use crate::schema::Schema;
use crate::toolbox::Toolbox;

/// What may follow a parameter.
const NEXT: [&str; 3] = [PARAMETER, FUNCTION_END, CALL_END];

/// From what follows `<function=`: the name, each value as text, and the rest. `ended` says that the turn has.
pub(super) fn read<'t>(
    text: &'t str,
    tools: &Toolbox,
    ended: bool,
) -> Result<(&'t str, Map<String, Value>, &'t str), Miss> {
    let (name, mut rest) = tag_name(text, tools.names())?;
    let objects = Schema::new(tools.parameters(name).unwrap_or(&Value::Bool(true))).arguments();
    let keys = || objects.iter().flat_map(|object| &object.members).map(|member| member.key);
    let takes = |key: &str| keys().any(|known| known == key) || objects.iter().any(|object| object.others.is_some());
    let mut arguments = Map::new();
    loop {
        rest = rest.trim_start();
        let unclosed = rest.starts_with(CALL_END) || ended && rest.is_empty() && !arguments.is_empty();
        if let Some(rest) = rest.strip_prefix(FUNCTION_END).or(unclosed.then_some(rest)) {
            return Ok((name, arguments, rest));
        }
        let Some(parameter) = rest.strip_prefix(PARAMETER) else {
            return Err(if NEXT.iter().any(|tag| tag.starts_with(rest)) { Miss::Unfinished } else { Miss::Never });
        };
        let (key, text) = tag_name(parameter, keys())?;
        let is_new_key = |tag: &str| {
            tag_name(tag, keys()).is_ok_and(|(next, _)| next != key && takes(next) && !arguments.contains_key(next))
        };
        let value;
        (value, rest) = split_value(text, is_new_key, ended).ok_or(Miss::Unfinished)?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        arguments.insert(key.to_owned(), value.strip_suffix('\n').unwrap_or(value).into());
    }
}

/// A tag's name and what follows the tag. A name that is `known` may have any characters.
fn tag_name<'t, 'k>(text: &'t str, known: impl Iterator<Item = &'k str> + Clone) -> Result<(&'t str, &'t str), Miss> {
    if known.clone().any(|name| name.starts_with(text)) {
        return Err(Miss::Unfinished);
    }
    let spelled = known.filter(|name| text.strip_prefix(name).is_some_and(|rest| rest.starts_with('>')));
    if let Some(end) = spelled.map(str::len).max() {
        return Ok((&text[..end], &text[end + 1..]));
    }
    let end = text.find(['>', '<', '\n']).ok_or(Miss::Unfinished)?;
    let rest = text[end..].strip_prefix('>').filter(|_| end > 0).ok_or(Miss::Never)?;
    Ok((text[..end].trim(), rest))
}

/// A value and what follows it.
///
/// A value may itself hold `</parameter>`, so the one that ends it has another tag after it. Models also leave it
/// out: the value then ends where another of the tool's parameters starts, or where the call ends.
fn split_value(text: &str, is_new_key: impl Fn(&str) -> bool, ended: bool) -> Option<(&str, &str)> {
    let leads_to = |rest: &str, tags: &[&str]| {
        let rest = rest.trim_start();
        tags.iter().any(|tag| rest.starts_with(tag)) || ended && rest.is_empty()
    };
    let mut first_closing = None;
    for (at, _) in text.match_indices('<') {
        let (value, tag) = text.split_at(at);
        // Where tags have lines of their own, one inside a line is more likely part of the value.
        let inside_line = value.starts_with('\n') && !value.ends_with('\n');
        if let Some(rest) = tag.strip_prefix(PARAMETER_END).filter(|rest| leads_to(rest, &NEXT)) {
            let after_function = rest.trim_start().strip_prefix(FUNCTION_END).filter(|_| inside_line);
            if after_function.is_none_or(|after| leads_to(after, &[CALL_END, CALL, FUNCTION])) {
                return Some((value, rest));
            }
            first_closing = first_closing.or(Some((value, rest)));
        }
        if inside_line {
            continue;
        }
        let closing = tag.strip_prefix(FUNCTION_END).map(str::trim_start);
        let closing = closing.unwrap_or(tag).strip_prefix(CALL_END).or(closing);
        if tag.strip_prefix(PARAMETER).is_some_and(&is_new_key)
            || closing.is_some_and(|rest| leads_to(rest, &[CALL, FUNCTION]))
        {
            return Some((value, tag));
        }
        first_closing = first_closing.or(closing.map(|_| (value, tag)));
    }
    first_closing.filter(|_| ended)
}
