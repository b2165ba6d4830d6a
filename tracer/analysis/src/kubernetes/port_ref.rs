//! A port by its number or its name, as a user or a manifest gives it.

use std::fmt;
use std::str::FromStr;

use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(untagged, expecting = "a port is a number from 1 to 65535, or its name")]
pub enum PortRef {
    Number(u16),
    Name(String),
}

impl PortRef {
    pub fn is(&self, number: u16, name: &str) -> bool {
        match self {
            Self::Number(wanted) => *wanted == number,
            Self::Name(wanted) => wanted == name,
        }
    }
}

impl FromStr for PortRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = text.contains(|c: char| c.is_ascii_alphabetic())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        match text.parse() {
            Ok(number) if number != 0 => Ok(Self::Number(number)),
            _ if is_name => Ok(Self::Name(text.to_owned())),
            _ => Err("a port is a number from 1 to 65535, or its name".to_owned()),
        }
    }
}

impl fmt::Display for PortRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Name(name) => name.fmt(f),
        }
    }
}
