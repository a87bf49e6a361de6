//! Reads a call of a dialect that has tags for each argument.

use serde_json::{Map, Value};

use super::literal::{self, Miss};
use crate::markup::{AS_JSON, Tags};
use crate::schema::Schema;
use crate::toolbox::Toolbox;

/// From a tool's name on: that name, the values, and the rest. `ended` says that the turn has. A value is text unless
/// the model has marked it as JSON.
pub(super) fn read<'t>(
    text: &'t str,
    tags: &Tags,
    tools: &Toolbox,
    ended: bool,
) -> Result<(&'t str, Map<String, Value>, &'t str), Miss> {
    let (name, mut rest) = match tags.name_end {
        "" => unmarked_name(text)?,
        end => name_before(end, text, tools.names())?,
    };
    let objects = Schema::new(tools.parameters(name).unwrap_or(&Value::Bool(true))).arguments();
    let keys = || objects.iter().flat_map(|object| &object.members).map(|member| member.key);
    let takes = |key: &str| keys().any(|known| known == key) || objects.iter().any(|object| object.others.is_some());
    let mut arguments = Map::new();
    loop {
        rest = rest.trim_start();
        let unclosed = rest.starts_with(tags.call_end) || ended && rest.is_empty() && !arguments.is_empty();
        if let Some(rest) = rest.strip_prefix(tags.function_end).or(unclosed.then_some(rest)) {
            return Ok((name, arguments, rest));
        }
        let parameter = rest.strip_prefix(tags.key).ok_or_else(|| Miss::of(rest, &after_parameter(tags)))?;
        let (key, text) = name_before(tags.key_end, parameter, keys())?;
        let (mark, text) = value_start(text, tags)?;
        let is_new_key = |tag: &str| {
            name_before(tags.key_end, tag, keys())
                .is_ok_and(|(next, _)| next != key && takes(next) && !arguments.contains_key(next))
        };
        let value;
        (value, rest) = split_value(text, tags, is_new_key, ended).ok_or(Miss::Unfinished)?;
        let value = value.strip_prefix(tags.padding).unwrap_or(value);
        let value = value.strip_suffix(tags.padding).unwrap_or(value);
        let parsed = (mark == AS_JSON).then(|| literal::whole(value)).flatten();
        arguments.insert(key.to_owned(), parsed.unwrap_or_else(|| value.into()));
    }
}

/// What may follow a parameter.
fn after_parameter(tags: &Tags) -> [&'static str; 3] {
    [tags.key, tags.function_end, tags.call_end]
}

/// A name that ends at the next tag or line, and what follows it.
fn unmarked_name(text: &str) -> Result<(&str, &str), Miss> {
    let end = text.find(['<', '\n']).ok_or(Miss::Unfinished)?;
    if end == 0 { Err(Miss::Never) } else { Ok((text[..end].trim(), &text[end..])) }
}

/// The name before `end`, and what follows that. A name that is `known` may have any characters.
fn name_before<'t, 'k>(
    end: &str,
    text: &'t str,
    known: impl Iterator<Item = &'k str> + Clone,
) -> Result<(&'t str, &'t str), Miss> {
    let inside_end = |rest: &str| rest.len() < end.len() && end.starts_with(rest);
    if known.clone().any(|name| name.starts_with(text) || text.strip_prefix(name).is_some_and(inside_end)) {
        return Err(Miss::Unfinished);
    }
    let spelled = known.filter(|name| text.strip_prefix(name).is_some_and(|rest| rest.starts_with(end)));
    if let Some(length) = spelled.map(str::len).max() {
        return Ok((&text[..length], &text[length + end.len()..]));
    }
    let length = text.find(|letter| matches!(letter, '<' | '\n') || end.starts_with(letter)).ok_or(Miss::Unfinished)?;
    let (name, rest) = text.split_at(length);
    if name.is_empty() {
        return Err(Miss::Never);
    }
    Ok((name.trim(), rest.strip_prefix(end).ok_or_else(|| Miss::of(rest, &[end]))?))
}

/// Which of the marks before a value a text starts with, and what follows that.
fn value_start<'t>(text: &'t str, tags: &Tags) -> Result<(&'static str, &'t str), Miss> {
    for &mark in tags.value {
        let text = if mark.is_empty() { text } else { text.trim_start() };
        match text.strip_prefix(mark) {
            Some(rest) => return Ok((mark, rest)),
            None if mark.starts_with(text) => return Err(Miss::Unfinished),
            None => {}
        }
    }
    Err(Miss::Never)
}

/// A value and what follows it.
///
/// A value may itself hold its closing tag, so the one that ends it has another tag after it. Models also leave it
/// out: the value then ends where another of the tool's parameters starts, or where the call ends. That
/// another call follows is known only at its first parameter, since the value may yet be closed.
fn split_value<'t>(
    text: &'t str,
    tags: &Tags,
    is_new_key: impl Fn(&str) -> bool,
    ended: bool,
) -> Option<(&'t str, &'t str)> {
    let leads_to = |rest: &str, tags: &[&str]| {
        let rest = rest.trim_start();
        tags.iter().any(|tag| rest.starts_with(tag)) || ended && rest.is_empty()
    };
    let (mut first_closing, mut before_call) = (None, None);
    for (at, _) in text.match_indices('<') {
        let (value, tag) = text.split_at(at);
        // Where tags have lines of their own, one inside a line is more likely part of the value.
        let inside_line = value.starts_with(tags.padding) && !value.ends_with(tags.padding);
        if let Some(rest) = tag.strip_prefix(tags.value_end).filter(|rest| leads_to(rest, &after_parameter(tags))) {
            let after_function = rest.trim_start().strip_prefix(tags.function_end).filter(|_| inside_line);
            if after_function.is_none_or(|after| leads_to(after, &[tags.call_end]) || leads_to(after, tags.openers)) {
                return Some((value, rest));
            }
            first_closing = first_closing.or(Some((value, rest)));
        }
        if before_call.is_some() && tag.starts_with(tags.key) {
            return before_call;
        }
        if inside_line {
            continue;
        }
        if tag.strip_prefix(tags.key).is_some_and(&is_new_key) {
            return Some((value, tag));
        }
        let closing = tag.strip_prefix(tags.function_end).map(str::trim_start);
        let closing = closing.unwrap_or(tag).strip_prefix(tags.call_end).or(closing);
        before_call = before_call.or(closing.filter(|rest| leads_to(rest, tags.openers)).map(|_| (value, tag)));
        first_closing = first_closing.or(closing.map(|_| (value, tag)));
    }
    before_call.or(first_closing).filter(|_| ended)
}
