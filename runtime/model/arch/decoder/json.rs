//! Typed access to an object in a `config.json`, with errors that name the key.

use crate::Result;
use crate::error::error;
use serde_json::{Map, Value};

#[derive(Clone, Copy)]
pub(in crate::model::arch) struct ConfigObject<'a>(&'a Map<String, Value>);

impl<'a> ConfigObject<'a> {
    /// `name` stands for the value in an error.
    pub fn new(value: &'a Value, name: &str) -> Result<Self> {
        value.as_object().map(Self).ok_or_else(|| error!(Input, "{name} must be a JSON object"))
    }

    /// Whether the key is there, even with a null value.
    pub fn has(self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// A key's value, unless it is absent or null.
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    pub fn keys(self) -> impl Iterator<Item = &'a str> {
        self.0.keys().map(String::as_str)
    }

    fn typed<T>(self, key: &str, kind: &str, convert: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let checked =
            |value| convert(value).ok_or_else(|| error!(Input, "{key} is {value}, and must be {kind}"));
        self.get(key).map(checked).transpose()
    }

    pub fn count(self, key: &str) -> Result<Option<u64>> {
        self.typed(key, "a whole number from 0 up", Value::as_u64)
    }

    pub fn required_count(self, key: &str) -> Result<u64> {
        self.count(key)?.ok_or_else(|| error!(Input, "it has no {key}"))
    }

    pub fn number(self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number", Value::as_f64)
    }

    /// A key's boolean value, or false if it is absent or null.
    pub fn flag(self, key: &str) -> Result<bool> {
        Ok(self.typed(key, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn list(self, key: &str) -> Result<Option<&'a [Value]>> {
        self.typed(key, "a list", |value| value.as_array().map(Vec::as_slice))
    }

    pub fn object(self, key: &str) -> Result<Option<Self>> {
        self.get(key).map(|value| Self::new(value, key)).transpose()
    }
}
