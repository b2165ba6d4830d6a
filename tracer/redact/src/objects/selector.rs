//! Selectors in Calico's language.

use podpath_analysis::kubernetes::NAMESPACE_NAME;
use podpath_analysis::kubernetes::policy::{ACCOUNT_PREFIX, Expression, NAMESPACE_PREFIX, is_own_label};

use crate::Redactor;

/// The key as the namespace or the service account itself has it.
pub fn own_key(key: &str) -> &str {
    [NAMESPACE_PREFIX, ACCOUNT_PREFIX].iter().find_map(|prefix| key.strip_prefix(prefix)).unwrap_or(key)
}

impl Redactor {
    pub(super) fn selector(&mut self, text: &str) -> String {
        match text.parse() {
            _ if text.is_empty() => String::new(),
            Ok(expression) => self.expression(&expression),
            // This does not parse either.
            Err(_) => self.removed(text),
        }
    }

    fn expression(&mut self, expression: &Expression) -> String {
        match expression {
            Expression::All => "all()".to_owned(),
            Expression::Global => "global()".to_owned(),
            Expression::Has(key) => format!("has({})", self.label_key(key)),
            Expression::In(key, values) => self.comparison(key, values, ["==", "in"]),
            Expression::Contains(key, part) => self.one_of_those(key, |value| value.contains(part)),
            Expression::StartsWith(key, start) => self.one_of_those(key, |value| value.starts_with(start)),
            Expression::EndsWith(key, end) => self.one_of_those(key, |value| value.ends_with(end)),
            Expression::Not(inner) => match &**inner {
                Expression::In(key, values) => self.comparison(key, values, ["!=", "not in"]),
                Expression::Has(_) => format!("!{}", self.expression(inner)),
                _ => format!("!({})", self.expression(inner)),
            },
            Expression::And(operands) => self.joined(operands, " && "),
            Expression::Or(operands) => self.joined(operands, " || "),
        }
    }

    fn joined(&mut self, operands: &[Expression], operator: &str) -> String {
        let texts = operands.iter().map(|operand| match operand {
            Expression::And(_) if operator == " || " => self.expression(operand),
            Expression::And(_) | Expression::Or(_) => format!("({})", self.expression(operand)),
            _ => self.expression(operand),
        });
        texts.collect::<Vec<_>>().join(operator)
    }

    fn comparison(&mut self, key: &str, values: &[String], [for_one, for_several]: [&str; 2]) -> String {
        let quote =
            |value: String| if value.contains('\'') { format!("\"{value}\"") } else { format!("'{value}'") };
        let values: Vec<String> = values.iter().map(|value| quote(self.name(value))).collect();
        match values.as_slice() {
            [value] => format!("{} {for_one} {value}", self.label_key(key)),
            _ => format!("{} {for_several} {{{}}}", self.label_key(key), values.join(", ")),
        }
    }

    /// A part of a value is no part of its replacement. So this lists the objects' values that pass the test.
    fn one_of_those(&mut self, key: &str, passes: impl Fn(&str) -> bool) -> String {
        let of = |key: &str| self.surveyed.label_values.get(key).into_iter().flatten().map(String::as_str);
        // Calico's own labels hold the names of namespaces and service accounts, and its word for Kubernetes.
        let added = of(NAMESPACE_NAME).chain(["default", "k8s"]).filter(|_| !is_own_label(own_key(key)));
        let mut values: Vec<String> =
            of(own_key(key)).chain(added).filter(|it| passes(it)).map(str::to_owned).collect();
        values.sort();
        values.dedup();
        self.comparison(key, &values, ["==", "in"])
    }
}
