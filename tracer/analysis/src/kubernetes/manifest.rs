//! One YAML or JSON document: an object, or a list of them. Each item is reduced as soon as it has been read,
//! so that a large cluster's dump is never in memory as a tree.

use std::fmt;
use std::marker::PhantomData;

use anyhow::{anyhow, bail};
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use super::Object;

/// The top-level fields of the kinds that podpath uses.
pub const FIELDS: [&str; 9] =
    ["apiVersion", "kind", "metadata", "spec", "status", "endpoints", "ports", "webhooks", "items"];

/// What an object is reduced to.
pub trait Reduced: Sized {
    fn read(version: Option<&str>, kind: &str, manifest: Value) -> Result<Option<Self>, String>;
}

impl Reduced for Object {
    fn read(version: Option<&str>, kind: &str, manifest: Value) -> Result<Option<Self>, String> {
        Self::read(version.map(group_of), kind, &manifest)
    }
}

/// The API group in an `apiVersion`.
pub fn group_of(version: &str) -> &str {
    version.rsplit_once('/').map_or("", |(group, _)| group)
}

pub enum Manifest<T = Object> {
    /// None for a kind that podpath has no use for.
    Object(Result<Option<Box<T>>, String>),
    /// The API server's own lists give the kind once, and not in each item.
    Kindless(Map<String, Value>),
    List(Vec<Self>),
}

impl<T: Reduced> Manifest<T> {
    pub fn into_objects(self) -> anyhow::Result<Vec<T>> {
        match self {
            Self::Object(object) => {
                Ok(object.map_err(|error| anyhow!(error))?.map(|it| *it).into_iter().collect())
            }
            Self::Kindless(_) => {
                bail!("an object or a list has no `kind`, so the file is probably cut short")
            }
            Self::List(items) => items.into_iter().try_fold(Vec::new(), |mut objects, item| {
                objects.extend(item.into_objects()?);
                Ok(objects)
            }),
        }
    }

    fn new(mut fields: Map<String, Value>, items: Option<Vec<Self>>) -> Self {
        let Some(Value::String(kind)) = fields.remove("kind") else { return Self::Kindless(fields) };
        let version = fields.remove("apiVersion");
        if let Some(item_kind) = kind.strip_suffix("List").or(items.is_some().then_some("")) {
            let typed = |item| match item {
                Self::Kindless(mut fields) if !item_kind.is_empty() => {
                    fields.insert("kind".to_owned(), item_kind.into());
                    fields.extend(version.clone().map(|version| ("apiVersion".to_owned(), version)));
                    Self::new(fields, None)
                }
                other => other,
            };
            return Self::List(items.into_iter().flatten().map(typed).collect());
        }
        let version = version.as_ref().and_then(Value::as_str);
        let mut manifest = Value::Object(fields);
        without_nulls(&mut manifest);
        Self::Object(T::read(version, &kind, manifest).map(|object| object.map(Box::new)))
    }
}

/// To Kubernetes a null field is an absent one, and a null in a list is an entry with no fields.
fn without_nulls(value: &mut Value) {
    match value {
        Value::Null => *value = Value::Object(Map::new()),
        Value::Array(entries) => entries.iter_mut().for_each(without_nulls),
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(without_nulls);
        }
        _ => {}
    }
}

impl<'de, T: Reduced> Deserialize<'de> for Manifest<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ManifestVisitor(PhantomData))
    }
}

struct ManifestVisitor<T>(PhantomData<T>);

impl<'de, T: Reduced> Visitor<'de> for ManifestVisitor<T> {
    type Value = Manifest<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object or a list of them")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Manifest<T>, A::Error> {
        let (mut fields, mut items) = (Map::new(), None);
        while let Some(key) = map.next_key::<String>()? {
            if key == "items" {
                items = map.next_value()?;
            } else if FIELDS.contains(&key.as_str()) {
                fields.insert(key, map.next_value()?);
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(Manifest::new(fields, items))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Manifest<T>, A::Error> {
        let items = std::iter::from_fn(|| seq.next_element().transpose());
        Ok(Manifest::List(items.collect::<Result<_, _>>()?))
    }
}
