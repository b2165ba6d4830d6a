//! Parses Calico's selector language. It accepts what Felix accepts, so a line break is not white space.

use std::str::FromStr;

use super::Expression;

/// How deep parentheses may nest.
pub const MAX_SELECTOR_DEPTH: usize = 64;
const MAX_QUOTED: usize = 24;

type Parsed<T> = Result<T, String>;

impl FromStr for Expression {
    type Err = String;

    fn from_str(text: &str) -> Parsed<Self> {
        let mut parser = Parser { rest: text, depth: 0 };
        if parser.at_end() {
            return Ok(Self::All);
        }
        let expression = parser.alternatives()?;
        if parser.at_end() { Ok(expression) } else { Err(parser.expected("&& or ||")) }
    }
}

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
}

fn is_label_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_./-".contains(character)
}

impl Parser<'_> {
    fn skip_spaces(&mut self) {
        self.rest = self.rest.trim_start_matches([' ', '\t']);
    }

    fn at_end(&mut self) -> bool {
        self.skip_spaces();
        self.rest.is_empty()
    }

    fn take(&mut self, token: &str) -> bool {
        self.skip_spaces();
        self.rest.strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    /// Takes all of these words, or none.
    fn take_words(&mut self, words: &[&str]) -> bool {
        let before = self.rest;
        let found = words.iter().all(|word| self.take(word)) && !self.rest.starts_with(is_label_character);
        if !found {
            self.rest = before;
        }
        found
    }

    fn expect(&mut self, token: &str) -> Parsed<()> {
        if self.take(token) { Ok(()) } else { Err(self.expected(token)) }
    }

    fn expected(&mut self, what: &str) -> String {
        if self.at_end() {
            return format!("expected {what} at its end");
        }
        format!("expected {what} at {:?}", self.rest.chars().take(MAX_QUOTED).collect::<String>())
    }

    fn alternatives(&mut self) -> Parsed<Expression> {
        self.chain("||", Expression::Or, |parser| parser.chain("&&", Expression::And, Self::operand))
    }

    fn chain(
        &mut self,
        operator: &str,
        combine: fn(Vec<Expression>) -> Expression,
        operand: impl Fn(&mut Self) -> Parsed<Expression>,
    ) -> Parsed<Expression> {
        let mut operands = vec![operand(self)?];
        while self.take(operator) {
            operands.push(operand(self)?);
        }
        Ok(if operands.len() == 1 { operands.swap_remove(0) } else { combine(operands) })
    }

    fn operand(&mut self) -> Parsed<Expression> {
        let mut negated = false;
        while self.take("!") {
            negated = !negated;
        }
        let operand = if self.take("(") {
            self.nested()?
        } else if self.take("has(") {
            let key = self.label()?;
            self.expect(")").map(|()| Expression::Has(key))?
        } else if self.take("all(") {
            self.expect(")").map(|()| Expression::All)?
        } else if self.take("global(") {
            self.expect(")").map(|()| Expression::Global)?
        } else {
            self.comparison()?
        };
        Ok(if negated { operand.negated() } else { operand })
    }

    fn nested(&mut self) -> Parsed<Expression> {
        self.depth += 1;
        if self.depth > MAX_SELECTOR_DEPTH {
            return Err(format!("it is nested deeper than {MAX_SELECTOR_DEPTH} levels"));
        }
        let inner = self.alternatives()?;
        self.depth -= 1;
        self.expect(")").map(|()| inner)
    }

    fn comparison(&mut self) -> Parsed<Expression> {
        let key = self.label()?;
        Ok(if self.take("==") {
            Expression::In(key, vec![self.string()?])
        } else if self.take("!=") {
            Expression::In(key, vec![self.string()?]).negated()
        } else if self.take_words(&["in"]) {
            Expression::In(key, self.set()?)
        } else if self.take_words(&["not", "in"]) {
            Expression::In(key, self.set()?).negated()
        } else if self.take_words(&["contains"]) {
            Expression::Contains(key, self.string()?)
        } else if self.take_words(&["starts", "with"]) {
            Expression::StartsWith(key, self.string()?)
        } else if self.take_words(&["ends", "with"]) {
            Expression::EndsWith(key, self.string()?)
        } else {
            return Err(self.expected("an operator such as =="));
        })
    }

    fn label(&mut self) -> Parsed<String> {
        self.skip_spaces();
        let length = self.rest.find(|character| !is_label_character(character)).unwrap_or(self.rest.len());
        if length == 0 {
            return Err(self.expected("a label"));
        }
        let (label, rest) = self.rest.split_at(length);
        self.rest = rest;
        Ok(label.to_owned())
    }

    fn string(&mut self) -> Parsed<String> {
        let quote = ["'", "\""].into_iter().find(|quote| self.take(quote));
        let quote = quote.ok_or_else(|| self.expected("a value in quotes"))?;
        let (value, rest) = self.rest.split_once(quote).ok_or("a quote is not closed")?;
        self.rest = rest;
        Ok(value.to_owned())
    }

    fn set(&mut self) -> Parsed<Vec<String>> {
        self.expect("{")?;
        let mut values = Vec::new();
        while !self.take("}") {
            values.push(self.string()?);
            if !self.take(",") {
                return self.expect("}").map(|()| values);
            }
        }
        Ok(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(selector: &str) -> Result<bool, ()> {
        let label = |key: &str| match key {
            "app" => Ok(Some("web-admin")),
            "in" | "all" => Ok(Some("")),
            "hidden" => Err(()),
            _ => Ok(None),
        };
        selector.parse::<Expression>().unwrap().matches(&label)
    }

    #[test]
    fn operators_bind_as_in_calico() {
        for selector in [
            "",
            "has( app ) || has(x) && has(y)",
            "!!has(app)&&!has(x)",
            "x != 'a' && x not in {} && app notin {\"a\",}",
            "app starts with 'web' && app ends with'min' && app contains '-'",
            "in in {''} && all == '' && all( )",
            "!(app == 'web' || x contains '')",
        ] {
            assert_eq!(matches(selector), Ok(true), "{selector}");
        }
        assert_eq!(matches("(has(app) || has(x)) && has(y)"), Ok(false));
    }

    #[test]
    fn a_label_that_is_not_known_counts_only_where_it_decides() {
        assert_eq!(matches("has(hidden) || has(app)"), Ok(true));
        assert_eq!(matches("has(hidden) && has(x)"), Ok(false));
        assert_eq!(matches("!has(hidden) && has(app)"), Err(()));
    }

    #[test]
    fn what_felix_refuses_is_refused() {
        for selector in
            ["app = 'a'", "app == a", "app == 'a", "has(a) has(b)", "(all()", "a in {,}", "all()\n", "é"]
        {
            assert!(selector.parse::<Expression>().is_err(), "{selector}");
        }
    }

    #[test]
    fn nesting_is_limited() {
        let nested =
            |depth| format!("{}all(){}", "!(".repeat(depth), ")".repeat(depth)).parse::<Expression>();
        assert!(nested(MAX_SELECTOR_DEPTH).is_ok());
        assert_eq!(nested(1_000_000).unwrap_err(), "it is nested deeper than 64 levels");
    }
}
