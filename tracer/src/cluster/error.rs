//! Why the cluster's objects could not be read. The advice is kept apart, because `--ssh` goes on without them.

use std::fmt;

#[derive(Debug)]
pub struct NoObjects {
    pub cause: String,
    /// A line each.
    pub advice: Vec<String>,
}

impl NoObjects {
    pub fn new(cause: impl fmt::Display) -> Self {
        Self { cause: format!("{cause:#}"), advice: Vec::new() }
    }

    pub fn advise(mut self, advice: impl Into<String>) -> Self {
        self.advice.push(advice.into());
        self
    }
}

impl std::error::Error for NoObjects {}

impl fmt::Display for NoObjects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.advice.iter().try_for_each(|line| write!(f, "\n{line}"))
    }
}
