//! Label selectors, as Kubernetes writes them in JSON and as Calico writes them in text.

use std::iter::Peekable;
use std::vec::IntoIter;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::list;
use crate::model::Labels;

#[derive(Clone, Debug, PartialEq)]
pub(in crate::rules) enum Selector {
    Has(String),
    In(String, Vec<String>),
    Not(Box<Self>),
    And(Vec<Self>),
    Or(Vec<Self>),
}

impl Selector {
    pub const ALL: Self = Self::And(Vec::new());

    pub fn equals(key: &str, value: &str) -> Self {
        Self::In(key.into(), vec![value.into()])
    }

    fn negated(self) -> Self {
        Self::Not(Box::new(self))
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        match self {
            Self::Has(key) => labels.contains_key(key),
            Self::In(key, values) => labels.get(key).is_some_and(|value| values.contains(value)),
            Self::Not(inner) => !inner.matches(labels),
            Self::And(parts) => parts.iter().all(|part| part.matches(labels)),
            Self::Or(parts) => parts.iter().any(|part| part.matches(labels)),
        }
    }

    /// The same selector for the labels that an endpoint inherits under this prefix.
    pub fn prefixed(self, prefix: &str) -> Self {
        let each = |parts: Vec<Self>| parts.into_iter().map(|part| part.prefixed(prefix)).collect();
        match self {
            Self::Has(key) => Self::Has(format!("{prefix}{key}")),
            Self::In(key, values) => Self::In(format!("{prefix}{key}"), values),
            Self::Not(inner) => inner.prefixed(prefix).negated(),
            Self::And(parts) => Self::And(each(parts)),
            Self::Or(parts) => Self::Or(each(parts)),
        }
    }

    /// A Kubernetes `LabelSelector`. An empty or absent one matches everything.
    pub fn from_json(selector: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let labels = selector["matchLabels"].as_object().into_iter().flatten();
        let expressions = list(&selector["matchExpressions"]).iter().map(|expression| {
            let key = text(&expression["key"]);
            let values = list(&expression["values"]).iter().map(text).collect();
            match expression["operator"].as_str() {
                Some("NotIn") => Self::In(key, values).negated(),
                Some("Exists") => Self::Has(key),
                Some("DoesNotExist") => Self::Has(key).negated(),
                _ => Self::In(key, values),
            }
        });
        Self::And(labels.map(|(key, value)| Self::equals(key, &text(value))).chain(expressions).collect())
    }

    /// Calico's language, without its operators on substrings.
    pub fn parse(text: &str) -> Result<Self> {
        let mut parser = Parser(tokens(text).into_iter().peekable());
        let selector = if text.trim().is_empty() { Ok(Self::ALL) } else { parser.alternatives() };
        let whole = selector.ok().filter(|_| parser.0.next().is_none());
        whole.with_context(|| format!("the lab cannot read the selector `{text}`"))
    }
}

/// Words, operators and strings. A string keeps its quotes.
fn tokens(text: &str) -> Vec<&str> {
    let in_word = |c: char| c.is_alphanumeric() || "_./-".contains(c);
    let (mut rest, mut tokens) = (text.trim_start(), Vec::new());
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '\'' | '"' => rest[1..].find(first).map_or(rest.len(), |end| end + 2),
            _ if in_word(first) => rest.find(|c| !in_word(c)).unwrap_or(rest.len()),
            _ if ["==", "!=", "&&", "||"].iter().any(|operator| rest.starts_with(operator)) => 2,
            _ => first.len_utf8(),
        };
        tokens.push(&rest[..length]);
        rest = rest[length..].trim_start();
    }
    tokens
}

struct Parser<'a>(Peekable<IntoIter<&'a str>>);

impl<'a> Parser<'a> {
    fn next(&mut self) -> Result<&'a str> {
        self.0.next().context("it ends early")
    }

    fn takes(&mut self, token: &str) -> bool {
        self.0.next_if_eq(&token).is_some()
    }

    fn expect(&mut self, token: &str) -> Result<()> {
        ensure!(self.takes(token), "`{token}` is missing");
        Ok(())
    }

    fn separated<T>(&mut self, separator: &str, part: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut parts = vec![part(self)?];
        while self.takes(separator) {
            parts.push(part(self)?);
        }
        Ok(parts)
    }

    fn alternatives(&mut self) -> Result<Selector> {
        self.separated("||", |parser| parser.separated("&&", Self::term).map(Selector::And)).map(Selector::Or)
    }

    fn term(&mut self) -> Result<Selector> {
        let enclosed = match self.next()? {
            "!" => return Ok(self.term()?.negated()),
            "(" => self.alternatives()?,
            "all" if self.takes("(") => Selector::ALL,
            "has" if self.takes("(") => Selector::Has(self.next()?.into()),
            key => return self.comparison(key),
        };
        self.expect(")")?;
        Ok(enclosed)
    }

    fn comparison(&mut self, key: &str) -> Result<Selector> {
        Ok(match self.next()? {
            "==" => Selector::equals(key, &self.string()?),
            "!=" => Selector::equals(key, &self.string()?).negated(),
            "in" => self.set(key)?,
            "not" if self.takes("in") => self.set(key)?.negated(),
            operator => bail!("`{operator}` is not known"),
        })
    }

    fn set(&mut self, key: &str) -> Result<Selector> {
        self.expect("{")?;
        let values = self.separated(",", Self::string)?;
        self.expect("}")?;
        Ok(Selector::In(key.into(), values))
    }

    fn string(&mut self) -> Result<String> {
        Ok(self.next()?.trim_matches(['\'', '"']).into())
    }
}
