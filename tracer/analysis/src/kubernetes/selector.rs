//! Kubernetes label selectors.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::policy::Expression;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "BTreeMap<String, Scalar>")]
pub struct Labels(pub BTreeMap<String, String>);

impl From<BTreeMap<String, Scalar>> for Labels {
    fn from(labels: BTreeMap<String, Scalar>) -> Self {
        Self(labels.into_iter().map(|(key, value)| (key, value.0)).collect())
    }
}

impl Labels {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn includes(&self, wanted: &Self) -> bool {
        wanted.0.iter().all(|(key, value)| self.get(key) == Some(value))
    }
}

impl fmt::Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.0.iter().map(|(key, value)| format!("{key}={value}")).collect();
        f.write_str(&pairs.join(","))
    }
}

/// A string, or a number or a boolean that lost its quotes in an editor.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Scalar(String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(match Value::deserialize(deserializer)? {
            Value::String(text) => text,
            other => other.to_string(),
        }))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Selector {
    #[serde(skip_serializing_if = "Labels::is_empty")]
    match_labels: Labels,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Requirement {
    key: String,
    operator: Operator,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    values: Vec<Scalar>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Requirement {
    fn holds(&self, labels: &Labels) -> bool {
        let value = labels.get(&self.key);
        let listed = self.values.iter().any(|listed| Some(listed.0.as_str()) == value);
        match self.operator {
            Operator::In => listed,
            Operator::NotIn => !listed,
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    }
}

impl Selector {
    pub fn of(labels: Labels) -> Self {
        Self { match_labels: labels, match_expressions: Vec::new() }
    }

    pub fn of_label(key: &str, value: &str) -> Self {
        Self::of(Labels([(key.to_owned(), value.to_owned())].into()))
    }

    /// As a Calico policy takes it. That language has no escapes, so what no valid label holds is left out.
    pub fn in_calico_syntax(&self) -> String {
        let safe = |text: &str| text.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_./".contains(c), "");
        let labels =
            self.match_labels.0.iter().map(|(key, value)| format!("{} == '{}'", safe(key), safe(value)));
        let expressions = self.match_expressions.iter().map(|Requirement { key, operator, values }| {
            let values: Vec<_> = values.iter().map(|value| format!("'{}'", safe(&value.0))).collect();
            let (key, values) = (safe(key), values.join(", "));
            match operator {
                Operator::In => format!("{key} in {{{values}}}"),
                Operator::NotIn => format!("{key} not in {{{values}}}"),
                Operator::Exists => format!("has({key})"),
                Operator::DoesNotExist => format!("!has({key})"),
            }
        });
        let terms: Vec<_> = labels.chain(expressions).collect();
        if terms.is_empty() { "all()".to_owned() } else { terms.join(" && ") }
    }

    /// Narrows it to what lacks this label.
    pub fn without(&mut self, key: &str) {
        let absent =
            Requirement { key: key.to_owned(), operator: Operator::DoesNotExist, values: Vec::new() };
        self.match_expressions.push(absent);
    }

    /// What both select. Some object must match both, so that an expression on a fixed label is known to hold.
    pub fn and(&self, other: &Self) -> Self {
        let mut both = self.clone();
        both.match_labels.0.extend(other.match_labels.0.clone());
        let undecided = |it: &&Requirement| both.match_labels.get(&it.key).is_none();
        let added = other
            .match_expressions
            .iter()
            .filter(undecided)
            .filter(|it| !self.match_expressions.contains(it));
        let added: Vec<_> = added.cloned().collect();
        both.match_expressions.extend(added);
        both
    }

    /// The value that it asks of this label.
    pub fn label(&self, key: &str) -> Option<&str> {
        self.match_labels.get(key)
    }

    /// An empty selector picks everything.
    pub fn is_empty(&self) -> bool {
        self.keys().next().is_none()
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        labels.includes(&self.match_labels) && self.match_expressions.iter().all(|each| each.holds(labels))
    }

    pub fn to_expression(&self) -> Expression {
        let labels = self.match_labels.0.iter().map(|(key, value)| Expression::equals(key, value));
        let expressions = self.match_expressions.iter().map(|Requirement { key, operator, values }| {
            let listed = || Expression::In(key.clone(), values.iter().map(|value| value.0.clone()).collect());
            match operator {
                Operator::In => listed(),
                Operator::NotIn => listed().negated(),
                Operator::Exists => Expression::Has(key.clone()),
                Operator::DoesNotExist => Expression::Has(key.clone()).negated(),
            }
        });
        Expression::And(labels.chain(expressions).collect())
    }

    /// The labels that it looks at.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        let expressions = self.match_expressions.iter().map(|requirement| &requirement.key);
        self.match_labels.0.keys().chain(expressions).map(String::as_str)
    }
}

/// As `kubectl -l` takes it.
impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let labels = (!self.match_labels.0.is_empty()).then(|| self.match_labels.to_string());
        let expressions = self.match_expressions.iter().map(|Requirement { key, operator, values }| {
            let values = values.iter().map(|value| value.0.as_str()).collect::<Vec<_>>().join(",");
            match operator {
                Operator::In => format!("{key} in ({values})"),
                Operator::NotIn => format!("{key} notin ({values})"),
                Operator::Exists => key.clone(),
                Operator::DoesNotExist => format!("!{key}"),
            }
        });
        f.write_str(&labels.into_iter().chain(expressions).collect::<Vec<_>>().join(","))
    }
}
