//! Sets and maps: their declarations, and the elements of those and of the anonymous ones in rules.

use smallvec::SmallVec;

use super::kind::Kind;
use super::scan::{Tokens, one_line, unquoted};
use super::selector::selector;
use crate::Table;
use crate::bits::Span;
use crate::op::Verdict;
use crate::parse::lines::excerpt;
use crate::set::{Data, Element, Mapping, Set};

/// What an element maps to.
#[derive(Clone, Debug, Default)]
pub enum Yields {
    #[default]
    Nothing,
    Verdict,
    Values(Vec<Kind>),
}

#[derive(Default)]
pub struct Shape {
    pub key: Vec<Kind>,
    pub yields: Yields,
}

impl Shape {
    /// From a `type` or a `typeof` statement.
    pub fn parse(mut tokens: Tokens<'_>) -> Option<Self> {
        let by_example = tokens.take()? == "typeof";
        let kinds = |tokens: &mut Tokens<'_>| {
            tokens.eat("interval");
            let mut kinds = Vec::new();
            while kinds.is_empty() || tokens.eat(".") {
                kinds.push(if by_example { selector(tokens)?.kind } else { Kind::of_type(tokens.take()?)? });
            }
            Some(kinds)
        };
        let key = kinds(&mut tokens)?;
        let yields = match tokens.eat(":") {
            false => Yields::Nothing,
            true if tokens.eat("verdict") => Yields::Verdict,
            true => Yields::Values(kinds(&mut tokens)?),
        };
        tokens.rest.is_empty().then_some(Self { key, yields })
    }

    /// From what is between the braces.
    pub fn set(&self, text: &str, table: &mut Table) -> Set {
        let mut tokens = Tokens::new(text);
        let mut elements = Vec::new();
        while !tokens.rest.is_empty() {
            let start = tokens;
            match self.element(&mut tokens, table).filter(|_| tokens.eat(",") || tokens.rest.is_empty()) {
                Some(element) => elements.push(element),
                None => {
                    return Set::new(
                        elements,
                        Some(format!("podpath does not understand the element {}", excerpt(start.rest))),
                    );
                }
            }
        }
        Set::new(elements, None)
    }

    fn element(&self, tokens: &mut Tokens<'_>, table: &mut Table) -> Option<Element> {
        let start = *tokens;
        let key = if tokens.eat("*") {
            self.key.iter().map(|_| Span::ALL).collect()
        } else {
            constants(&self.key, tokens)??
        };
        // Timeouts, counters and a comment.
        while !matches!(tokens.peek(), "" | "," | ":") {
            match tokens.take()? {
                "counter" => {}
                "timeout" | "expires" | "comment" | "packets" | "bytes" => drop(tokens.take()?),
                _ => return None,
            }
        }
        let (verdict, values) = match &self.yields {
            Yields::Nothing => return Some(Element { key, data: Data::Member }),
            _ if !tokens.eat(":") => return None,
            Yields::Verdict => (Some(verdict(tokens, table)?), Vec::new()),
            Yields::Values(kinds) => (None, constants(kinds, tokens)??.into_vec()),
        };
        Some(Element {
            key,
            data: Data::Mapped(Box::new(Mapping { verdict, values, text: one_line(tokens.since(start)) })),
        })
    }
}

/// A constant of each kind, joined by dots. The outer `None`: they are not there. The inner: one is not understood.
pub fn constants(kinds: &[Kind], tokens: &mut Tokens<'_>) -> Option<Option<SmallVec<[Span; 1]>>> {
    let mut spans = Vec::with_capacity(kinds.len());
    for (index, kind) in kinds.iter().enumerate() {
        if index > 0 {
            tokens.expect(".")?;
        }
        spans.push(kind.constant(tokens)?);
    }
    Some(spans.into_iter().collect())
}

pub fn verdict(tokens: &mut Tokens<'_>, table: &mut Table) -> Option<Verdict> {
    let word = tokens.take()?;
    let mut chain = || Some(table.chain_id(unquoted(tokens.take().filter(|&name| name != "{")?)));
    Some(match word {
        "accept" => Verdict::Accept,
        "drop" => Verdict::Drop,
        "continue" => Verdict::Continue,
        "return" => Verdict::Return,
        "jump" => Verdict::Jump(chain()?),
        "goto" => Verdict::Goto(chain()?),
        _ => return None,
    })
}
