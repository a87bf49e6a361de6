//! Reads a request's JSON, so that every complaint names its field. Null counts as absent, and unknown fields are
//! never looked at.

use std::fmt::Display;

use serde::Deserialize;
use serde_json::Value;

use crate::failure::Failure;

/// A value, and the way to it from the top of the body.
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn at(&self, key: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { value: &self.value[key], path: format!("{}{dot}{key}", self.path) }
    }

    /// This field, or `other` if it is absent.
    pub fn or(self, other: Self) -> Self {
        if self.is_absent() && !other.is_absent() { other } else { self }
    }

    pub fn is_absent(&self) -> bool {
        self.value.is_null()
    }

    /// Absent, false, zero or empty.
    pub fn is_unused(&self) -> bool {
        match self.value {
            Value::Null => true,
            Value::Bool(on) => !on,
            Value::Number(number) => number.as_f64() == Some(0.0),
            Value::String(text) => text.is_empty(),
            Value::Array(items) => items.is_empty(),
            Value::Object(fields) => fields.is_empty(),
        }
    }

    /// The `type` of an object, or a string itself; empty for anything else.
    pub fn kind(&self) -> &'a str {
        self.value.as_str().or(self.value["type"].as_str()).unwrap_or_default()
    }

    pub fn optional<T: Deserialize<'a>>(&self) -> Result<Option<T>, Failure> {
        Option::deserialize(self.value).map_err(|error| self.invalid(error))
    }

    pub fn required<T: Deserialize<'a>>(&self) -> Result<T, Failure> {
        self.optional()?.ok_or_else(|| self.invalid("this field is required"))
    }

    /// The value, or its type's default if it is absent.
    pub fn or_default<T: Deserialize<'a> + Default>(&self) -> Result<T, Failure> {
        Ok(self.optional()?.unwrap_or_default())
    }

    /// A whole number. Clients whose language has one type of number may write it as `40.0`.
    pub fn integer(&self) -> Result<Option<i128>, Failure> {
        match self.value.as_f64().filter(|number| self.value.is_f64() && number.fract() == 0.0) {
            Some(number) => Ok(Some(number as i128)),
            None => self.optional(),
        }
    }

    /// A count no larger than `most`.
    pub fn up_to(&self, most: usize) -> Result<Option<usize>, Failure> {
        let count = |number| usize::try_from(number).ok().filter(|&count| count <= most);
        let problem = || self.invalid(format_args!("must be from 0 to {most}"));
        self.integer()?.map(|number| count(number).ok_or_else(problem)).transpose()
    }

    /// A count, where -1 means no limit.
    pub fn limit(&self) -> Result<Option<usize>, Failure> {
        match self.integer()? {
            Some(..-1) => Err(self.invalid("must be 0 or more, or -1 for no limit")),
            number => Ok(number.map(|number| usize::try_from(number).unwrap_or(usize::MAX))),
        }
    }

    /// Overwrites a setting if the field is present.
    pub fn set<T: Deserialize<'a>>(&self, setting: &mut T) -> Result<(), Failure> {
        self.optional().map(|value| value.into_iter().for_each(|value| *setting = value))
    }

    /// The items of a list; none if it is absent.
    pub fn items(&self) -> Result<Vec<Self>, Failure> {
        let item = |(index, value)| Self { value, path: format!("{}[{index}]", self.path) };
        match self.value {
            Value::Array(items) => Ok(items.iter().enumerate().map(item).collect()),
            Value::Null => Ok(Vec::new()),
            _ => Err(self.invalid("must be a list")),
        }
    }

    /// The items of a list that must have some.
    pub fn some_items(&self) -> Result<Vec<Self>, Failure> {
        Some(self.items()?)
            .filter(|items| !items.is_empty())
            .ok_or_else(|| self.invalid("must be a list that is not empty"))
    }

    /// Refuses a feature that would change the answer if it were ignored.
    pub fn unsupported(&self, advice: &str) -> Result<(), Failure> {
        if self.is_unused() { Ok(()) } else { Err(self.invalid(format_args!("is not supported; {advice}"))) }
    }

    pub fn invalid(&self, problem: impl Display) -> Failure {
        Failure::invalid(format!("{}: {:.300}", self.path, problem.to_string())).about(&self.path)
    }
}
