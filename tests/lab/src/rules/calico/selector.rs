//! Kubernetes label selectors, on objects as JSON.

use serde_json::Value;

use crate::model::Labels;

/// The elements of an array. An absent field has none.
pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// An empty selector matches everything.
pub(super) fn matches(selector: &Value, labels: &Labels) -> bool {
    let label = |key: &str| labels.get(key).map(String::as_str);
    let mut wanted = selector["matchLabels"].as_object().into_iter().flatten();
    let expression = |expression: &Value| {
        let value = expression["key"].as_str().and_then(label);
        let listed = value.is_some_and(|value| list(&expression["values"]).iter().any(|item| item == value));
        match expression["operator"].as_str() {
            Some("In") => listed,
            Some("NotIn") => !listed,
            Some("Exists") => value.is_some(),
            Some("DoesNotExist") => value.is_none(),
            _ => false,
        }
    };
    wanted.all(|(key, value)| label(key) == value.as_str())
        && list(&selector["matchExpressions"]).iter().all(expression)
}
