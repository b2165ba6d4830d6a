//! A selector in Calico's language, into which Kubernetes' selectors are also converted.

/// Calico gives an endpoint the labels of its namespace and of its service account under these prefixes.
pub const NAMESPACE_PREFIX: &str = "pcns.";
pub const ACCOUNT_PREFIX: &str = "pcsa.";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Expression {
    All,
    Global,
    Has(String),
    In(String, Vec<String>),
    Contains(String, String),
    StartsWith(String, String),
    EndsWith(String, String),
    Not(Box<Self>),
    And(Vec<Self>),
    Or(Vec<Self>),
}

/// A label's value, if the endpoint has the label. An error says why that is not known.
pub type Label<'a, E> = Result<Option<&'a str>, E>;

impl Expression {
    pub fn equals(key: &str, value: &str) -> Self {
        Self::In(key.to_owned(), vec![value.to_owned()])
    }

    /// The labels that it looks at, each once.
    pub fn keys(&self) -> Vec<&str> {
        let mut keys = Vec::new();
        self.for_each_leaf(&mut |leaf| {
            if let Self::Has(key)
            | Self::In(key, _)
            | Self::Contains(key, _)
            | Self::StartsWith(key, _)
            | Self::EndsWith(key, _) = leaf
                && !keys.contains(&key.as_str())
            {
                keys.push(key.as_str());
            }
        });
        keys
    }

    pub fn negated(self) -> Self {
        Self::Not(Box::new(self))
    }

    /// A label that is not known is an error only where the result depends on it.
    pub fn matches<'a, E>(&self, label: &impl Fn(&str) -> Label<'a, E>) -> Result<bool, E> {
        Ok(match self {
            Self::All | Self::Global => true,
            Self::Has(key) => label(key)?.is_some(),
            Self::In(key, values) => label(key)?.is_some_and(|own| values.iter().any(|value| value == own)),
            Self::Contains(key, part) => label(key)?.is_some_and(|own| own.contains(part)),
            Self::StartsWith(key, start) => label(key)?.is_some_and(|own| own.starts_with(start)),
            Self::EndsWith(key, end) => label(key)?.is_some_and(|own| own.ends_with(end)),
            Self::Not(inner) => !inner.matches(label)?,
            Self::And(operands) => all(operands.iter().map(|operand| operand.matches(label)))?,
            Self::Or(operands) => any(operands.iter().map(|operand| operand.matches(label)))?,
        })
    }

    /// Labels that whatever it matches must have, each with its value.
    pub fn required(&self) -> Vec<(&str, &str)> {
        match self {
            Self::In(key, values) if values.len() == 1 => vec![(key, &values[0])],
            Self::And(operands) => operands.iter().flat_map(Self::required).collect(),
            _ => Vec::new(),
        }
    }

    /// Calls `visit` with each comparison in it.
    pub fn for_each_leaf<'a>(&'a self, visit: &mut impl FnMut(&'a Self)) {
        match self {
            Self::Not(inner) => inner.for_each_leaf(visit),
            Self::And(operands) | Self::Or(operands) => {
                operands.iter().for_each(|it| it.for_each_leaf(visit))
            }
            leaf => visit(leaf),
        }
    }

    fn change_leaves(&mut self, change: &impl Fn(&mut Self)) {
        match self {
            Self::Not(inner) => inner.change_leaves(change),
            Self::And(operands) | Self::Or(operands) => {
                operands.iter_mut().for_each(|operand| operand.change_leaves(change));
            }
            leaf => change(leaf),
        }
    }

    pub(super) fn with_prefix(mut self, prefix: &str) -> Self {
        self.change_leaves(&|leaf| {
            if let Self::Has(key)
            | Self::In(key, _)
            | Self::Contains(key, _)
            | Self::StartsWith(key, _)
            | Self::EndsWith(key, _) = leaf
            {
                key.insert_str(0, prefix);
            }
        });
        self
    }

    pub(super) fn replace(&mut self, old: &Self, new: &Self) {
        self.change_leaves(&|leaf| {
            if leaf == old {
                *leaf = new.clone();
            }
        });
    }
}

/// Three-valued logic: one true settles it, whatever is not known of the others.
pub fn any<E>(values: impl IntoIterator<Item = Result<bool, E>>) -> Result<bool, E> {
    let mut result = Ok(false);
    for value in values {
        match value {
            Ok(true) => return Ok(true),
            Err(_) if result.is_ok() => result = value,
            _ => {}
        }
    }
    result
}

/// Three-valued logic: one false settles it.
pub fn all<E>(values: impl IntoIterator<Item = Result<bool, E>>) -> Result<bool, E> {
    any(values.into_iter().map(|value| value.map(|holds| !holds))).map(|fails| !fails)
}
