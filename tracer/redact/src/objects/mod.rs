//! Kubernetes objects. A field is kept only if `fields` lists it, and no text is copied unless it is a known constant.

mod annotations;
mod fields;
mod selector;

use podpath_analysis::kubernetes::policy::{ADMIN_GROUP, CALICO_CRD_GROUP, CALICO_GROUP, Policy};
use podpath_analysis::kubernetes::{NAMESPACE_NAME, Object};
use podpath_analysis::policy::{chain_hash, chain_ids};
use serde_json::{Map, Value, json};

use self::fields::Field;
use crate::Redactor;
use crate::rules::HASH_START;
use crate::vocabulary::{API_WORDS, OBJECT_CONSTANTS};

/// What becomes of a field that is not listed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Unlisted {
    Removed,
    /// In a policy, a field that podpath does not evaluate makes a rule unknown. Without it, the rule would match more.
    Emptied,
}

/// A label's value may have lost its quotes in an editor.
fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

impl Redactor {
    /// Notes what only the whole object tells.
    pub(crate) fn survey_object(&mut self, manifest: &Value) {
        let mut scopes = vec![&manifest["metadata"]["namespace"], &manifest["spec"]["serviceAccountName"]];
        let policy = match Object::from_api(manifest).ok().flatten() {
            Some(Object::Policy(policy)) => Some(policy),
            Some(Object::NetworkPolicy(policy)) => Some(Policy::from(&policy)),
            Some(Object::Node(node)) => {
                node.pod_ranges
                    .iter()
                    .filter(|_| node.has_flannel)
                    .for_each(|&range| self.note_pod_range(range));
                None
            }
            Some(Object::Namespace(_) | Object::ServiceAccount(_)) => {
                scopes.push(&manifest["metadata"]["name"]);
                None
            }
            _ => None,
        };
        let ids = policy.iter().flat_map(chain_ids);
        self.surveyed.chain_ids.extend(ids.map(|id| (chain_hash(&id)[..HASH_START].to_owned(), id)));
        let names = self.surveyed.label_values.entry(NAMESPACE_NAME.to_owned()).or_default();
        names.extend(scopes.into_iter().filter_map(Value::as_str).map(str::to_owned));
    }

    /// For one of the kinds that podpath uses.
    pub fn object(&mut self, manifest: &Value) -> Value {
        let (version, kind) =
            (manifest["apiVersion"].as_str(), manifest["kind"].as_str().unwrap_or_default());
        let group = version.and_then(|version| version.split_once('/')).map_or("", |(group, _)| group);
        let is_policy = kind.ends_with("NetworkPolicy") || matches!(kind, "Profile" | "EgressFirewall");
        let is_evaluated =
            ["", "networking.k8s.io", "extensions", ADMIN_GROUP, CALICO_GROUP, CALICO_CRD_GROUP]
                .contains(&group);

        let mut object = json!({ "kind": self.kind(kind) });
        if let Some(version) = version {
            object["apiVersion"] = self.name_keeping(version, |word| API_WORDS.contains(word)).into();
        }
        for (key, field) in
            ["metadata", "spec", "status", "endpoints", "ports", "webhooks"].map(|it| (it, &manifest[it]))
        {
            let unlisted = if is_policy && key == "spec" { Unlisted::Emptied } else { Unlisted::Removed };
            if !field.is_null() && (key == "metadata" || !is_policy || is_evaluated) {
                object[key] = self.field(Field::Constant, field, unlisted);
            }
        }
        if let Some(name) = manifest["metadata"]["name"].as_str() {
            object["metadata"]["name"] =
                match name.strip_prefix("node.").filter(|_| kind == "FelixConfiguration") {
                    Some(node) => format!("node.{}", self.name(node)).into(),
                    None => self.object_name(name).into(),
                };
        }
        object
    }

    /// Of another plugin's kind of policy, the name says whether it is for the whole cluster.
    fn kind(&mut self, kind: &str) -> String {
        if OBJECT_CONSTANTS.contains(kind.to_ascii_lowercase().as_str()) {
            return kind.to_owned();
        }
        let scope = if kind.contains("Cluster") || kind.contains("Global") { "Cluster" } else { "" };
        let replacement = format!("{}{scope}NetworkPolicy", self.key.tag(kind, 11));
        self.key.remember(replacement, kind)
    }

    fn field(&mut self, field: Field, value: &Value, unlisted: Unlisted) -> Value {
        match (field, value) {
            (_, Value::Array(entries)) => {
                entries.iter().map(|entry| self.field(field, entry, unlisted)).collect()
            }
            (Field::Labels | Field::LabelsOrSelector, Value::Object(labels)) => self.labels(labels),
            (Field::Annotations, Value::Object(annotations)) => self.annotations(annotations),
            (Field::Metadata, Value::Object(fields)) => self.fields(fields, Unlisted::Removed),
            (_, Value::Object(fields)) => self.fields(fields, unlisted),
            (_, Value::String(text)) => self.text(field, text).into(),
            (Field::Name | Field::Namespace, Value::Number(_) | Value::Bool(_)) => {
                self.name(&as_text(value)).into()
            }
            (_, Value::Number(_) | Value::Bool(_) | Value::Null) => value.clone(),
        }
    }

    fn fields(&mut self, fields: &Map<String, Value>, unlisted: Unlisted) -> Value {
        let kept = fields.iter().filter_map(|(key, value)| match Field::named(key) {
            Some(field) => Some((key.clone(), self.field(field, value, unlisted))),
            None if unlisted == Unlisted::Removed => None,
            None if fields::is_unevaluated(key) => Some((key.clone(), json!({}))),
            None => Some((self.opaque("", key), json!({}))),
        });
        kept.collect()
    }

    fn text(&mut self, field: Field, text: &str) -> String {
        let is_constant = text.is_empty() || OBJECT_CONSTANTS.contains(text.to_ascii_lowercase().as_str());
        let is_port = text.splitn(2, ':').all(|number| number.parse::<u16>().is_ok());
        match field {
            Field::Constant if is_constant || is_port => text.to_owned(),
            Field::Port if is_port => text.to_owned(),
            Field::Tier if matches!(text, "Admin" | "Baseline") => text.to_owned(),
            Field::Name | Field::Port | Field::Tier => self.name(text),
            Field::Namespace => self.object_name(text),
            Field::Address if text == "None" => text.to_owned(),
            Field::Address => self.address_text(text).unwrap_or_else(|| self.host(text)),
            Field::Device => self.device(text),
            Field::LabelKey => self.label_key(text),
            Field::Selector | Field::LabelsOrSelector => self.selector(text),
            Field::Time if text.parse::<jiff::Timestamp>().is_ok() => text.to_owned(),
            Field::Url => self.url(&podpath_analysis::kubernetes::url_without_path(text)),
            Field::Version => self.version(text),
            Field::Constant | Field::Time | Field::Labels | Field::Annotations | Field::Metadata => {
                self.opaque("", text)
            }
        }
    }

    fn labels(&mut self, labels: &Map<String, Value>) -> Value {
        let replaced = labels.iter().map(|(key, value)| {
            let value = as_text(value);
            let label = (self.label_key(key), Value::from(self.name(&value)));
            self.surveyed.label_values.entry(selector::own_key(key).to_owned()).or_default().insert(value);
            label
        });
        replaced.collect()
    }
}
