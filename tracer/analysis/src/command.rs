//! A shell command as a value. Its words may come from a node or a cluster, so they are quoted when it is shown.

use std::borrow::Cow;
use std::fmt;

use serde::{Serialize, Serializer};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Command(Vec<Token>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Token {
    Word(String),
    Pipe,
    And,
    Redirect,
}

impl Command {
    /// The file that [`Self::save_objects`] writes.
    pub const OBJECTS_FILE: &str = "cluster.yaml";

    /// One program and its arguments.
    pub fn new(words: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self(Vec::new()).args(words)
    }

    /// `podpath ARGUMENTS -o fix | kubectl OPTIONS apply -f -`.
    pub fn apply_fix(arguments: impl IntoIterator<Item: AsRef<str>>, kubectl_options: &[String]) -> Self {
        let apply = Self::new(["kubectl"]).args(kubectl_options).args(["apply", "-f", "-"]);
        Self::new(["podpath"]).args(arguments).args(["-o", "fix"]).join(Token::Pipe, apply)
    }

    /// Saves the Kubernetes objects that `--objects` reads.
    pub fn save_objects() -> Self {
        Self::new(["kubectl", "get", "nodes,ns,pods,svc,endpointslices,netpol", "-A", "-o", "yaml"])
            .join(Token::Redirect, Self::new([Self::OBJECTS_FILE]))
    }

    pub fn args(mut self, words: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.0.extend(words.into_iter().map(|word| Token::Word(word.as_ref().to_owned())));
        self
    }

    /// `next` runs only if this command succeeds.
    pub fn and(self, next: Self) -> Self {
        self.join(Token::And, next)
    }

    /// `next` reads this command's output.
    pub fn pipe(self, next: Self) -> Self {
        self.join(Token::Pipe, next)
    }

    pub fn tokens(&self) -> &[Token] {
        &self.0
    }

    /// The first word, and each that follows a pipe or `&&`.
    pub fn programs_mut(&mut self) -> impl Iterator<Item = &mut String> {
        let parts = self.0.split_mut(|token| matches!(token, Token::Pipe | Token::And));
        parts.filter_map(|part| if let Token::Word(word) = part.first_mut()? { Some(word) } else { None })
    }

    /// False if a word has a control character, which would not survive being printed and copied.
    pub fn is_printable(&self) -> bool {
        !self.0.iter().any(|token| matches!(token, Token::Word(word) if word.contains(char::is_control)))
    }

    fn join(mut self, operator: Token, next: Self) -> Self {
        self.0.push(operator);
        self.0.extend(next.0);
        self
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./:=,@".contains(&byte);
        match self {
            Self::Word(word) if !word.is_empty() && word.bytes().all(is_plain) => f.write_str(word),
            // Only a NUL can't be quoted.
            Self::Word(word) => f.write_str(&shlex::try_quote(word).unwrap_or(Cow::Borrowed("''"))),
            Self::Pipe => f.write_str("|"),
            Self::And => f.write_str("&&"),
            Self::Redirect => f.write_str(">"),
        }
    }
}

impl fmt::Display for Command {
    /// One line for a shell.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Token::to_string).collect::<Vec<_>>().join(" "))
    }
}

impl Serialize for Command {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_name_cannot_break_out_of_a_command() {
        let words = ["ip", "link", "set", "a;reboot$(x)`y`", "up"];
        assert_eq!(shlex::split(&Command::new(words).to_string()).unwrap(), words);
        assert_eq!(Command::new(["sysctl", "-w", "a.b_c=1"]).to_string(), "sysctl -w a.b_c=1");
    }

    #[test]
    fn only_structure_is_an_operator() {
        let command = Command::new(["a", "&&", "|"]).and(Command::new(["b", ""]));
        assert_eq!(command.to_string(), "a '&&' '|' && b ''");
        assert_eq!(
            Command::apply_fix(["report", "my dir"], &["--context=x".into()]).to_string(),
            "podpath report 'my dir' -o fix | kubectl --context=x apply -f -"
        );
    }

    #[test]
    fn errors_and_fixes_save_the_same_objects() {
        assert_eq!(Command::save_objects().to_string(), crate::kubernetes::SAVE_COMMAND);
    }
}
