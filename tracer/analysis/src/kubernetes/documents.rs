//! Finds the YAML and JSON documents in a file as people save it: among prompts, warnings and code fences,
//! indented, and several in a row with nothing between them.

use anyhow::{anyhow, ensure};
use serde_saphyr::NonFiniteFloatPolicy;

use super::manifest::{FIELDS, Manifest, Reduced};

/// kubectl's deepest output, managed fields included, is about a third of this.
const MAX_DEPTH: usize = 64;

/// Those of the kinds that podpath uses.
pub fn objects<T: Reduced>(text: &str) -> anyhow::Result<Vec<T>> {
    let manifests = parse(text)?;
    ensure!(!manifests.is_empty(), "it holds no Kubernetes object in YAML or JSON");
    Manifest::List(manifests).into_objects()
}

fn parse<T: Reduced>(text: &str) -> anyhow::Result<Vec<Manifest<T>>> {
    let mut cursor = Cursor { rest: text, line: 1 };
    let mut manifests = Vec::new();
    while let Some(line) = cursor.peek() {
        if begins_json(cursor.rest) {
            manifests.push(json(&mut cursor)?);
        } else if key(line).is_some() {
            manifests.extend(yaml_block(&mut cursor)?);
        } else {
            cursor.advance(line.len());
        }
    }
    Ok(manifests)
}

struct Cursor<'a> {
    rest: &'a str,
    line: usize,
}

impl<'a> Cursor<'a> {
    /// The next line, with its line end.
    fn peek(&self) -> Option<&'a str> {
        self.rest.split_inclusive('\n').next()
    }

    fn advance(&mut self, bytes: usize) {
        let (passed, rest) = self.rest.split_at_checked(bytes).unwrap_or((self.rest, ""));
        self.line += passed.matches('\n').count();
        self.rest = rest;
    }
}

/// `[root@node ~]#` is a prompt.
fn begins_json(text: &str) -> bool {
    let text = text.trim_start_matches([' ', '\t']);
    text.strip_prefix('[').map_or(text, str::trim_start).starts_with('{')
}

fn json<T: Reduced>(cursor: &mut Cursor<'_>) -> anyhow::Result<Manifest<T>> {
    let mut values = serde_json::Deserializer::from_str(cursor.rest).into_iter();
    match values.next().ok_or_else(|| anyhow!("line {} begins no JSON value", cursor.line))? {
        Ok(manifest) => {
            cursor.advance(values.byte_offset());
            Ok(manifest)
        }
        Err(error) if error.is_eof() => Err(anyhow!("the JSON from line {} on is cut short", cursor.line)),
        // YAML's flow style looks like JSON, and forgives comments and trailing commas.
        Err(error) => {
            let document = cursor.rest.split("\n---").next().unwrap_or_default();
            let line = cursor.line + error.line().saturating_sub(1);
            let manifest = yaml(document).map_err(|_| {
                let reason = error.to_string();
                anyhow!(
                    "line {line} is not valid JSON: {}",
                    reason.split(" at line ").next().unwrap_or_default()
                )
            })?;
            cursor.advance(document.len());
            Ok(manifest)
        }
    }
}

/// The key that a line begins with, after a list's dash. kubectl's own messages look like keys.
fn key(line: &str) -> Option<&str> {
    let line = line.trim();
    let (key, value) = line.strip_prefix("- ").unwrap_or(line).split_once(':')?;
    let key = key.trim().trim_matches(['"', '\'']);
    let is_name = key.chars().all(|c| c.is_ascii_alphanumeric() || "-_./<".contains(c));
    let is_message = ["warning", "error", "sudo", "bash"].iter().any(|word| key.eq_ignore_ascii_case(word));
    (is_name && !is_message && (value.is_empty() || value.starts_with([' ', '\t']))).then_some(key)
}

fn indentation(line: &str) -> usize {
    line.len() - line.trim_start_matches([' ', '\t']).len()
}

fn is_blank(line: &str) -> bool {
    matches!(line.trim_start().chars().next(), None | Some('#'))
}

/// Takes the lines that belong to the block at the cursor. None where that is only prose with a colon in it.
fn yaml_block<T: Reduced>(cursor: &mut Cursor<'_>) -> anyhow::Result<Option<Manifest<T>>> {
    let (first_line, margin) = (cursor.line, cursor.peek().map_or(0, indentation));
    let is_list = cursor.peek().is_some_and(|line| line.trim_start().starts_with("- "));
    let mut fields = Vec::new();
    let mut block = String::new();
    while let Some(line) = cursor.peek() {
        let is_item = line.trim_start().starts_with("- ") || line.trim() == "-";
        let field = key(line).filter(|key| FIELDS.contains(key));
        if !is_blank(line) {
            let belongs = match indentation(line).cmp(&margin) {
                std::cmp::Ordering::Less => false,
                // A remark such as `Objects:` is not the parent of an indented dump.
                std::cmp::Ordering::Greater => is_list || !fields.is_empty() || field != Some("apiVersion"),
                std::cmp::Ordering::Equal if is_item => true,
                // `kubectl get … >> file` puts no `---` between two dumps.
                std::cmp::Ordering::Equal => {
                    let repeats =
                        field.is_some_and(|it| matches!(it, "apiVersion" | "kind") && fields.contains(&it));
                    !is_list && key(line).is_some() && !repeats
                }
            };
            if !belongs {
                break;
            }
            let at_top = is_list || (indentation(line) == margin && !is_item);
            fields.extend(field.filter(|field| at_top && !fields.contains(field)));
        }
        block.push_str(line.get(margin..).filter(|_| indentation(line) >= margin).unwrap_or("\n"));
        cursor.advance(line.len());
    }
    if !fields.iter().any(|&field| matches!(field, "apiVersion" | "kind" | "metadata" | "spec" | "items")) {
        return Ok(None);
    }
    refuse_interruption(cursor, margin)?;
    // Parsed again only for the error, so that it counts lines as the file does.
    let located = |_| yaml(&("\n".repeat(first_line - 1) + &block));
    yaml(&block).or_else(located).map(Some).map_err(|error| anyhow!("its YAML is not usable: {error}"))
}

/// A stray line amid an object, such as the end of one that a terminal wrapped, would silently halve it.
fn refuse_interruption(cursor: &Cursor<'_>, margin: usize) -> anyhow::Result<()> {
    let mut lines = cursor.rest.lines().take(64).filter(|line| !is_blank(line));
    let (Some(stray), Some(next)) = (lines.next(), lines.next()) else { return Ok(()) };
    let is_boundary =
        ["---", "...", "```", "~~~", "{"].iter().any(|mark| stray.trim_start().starts_with(mark));
    let begins_anew = |line| matches!(key(line), Some("apiVersion" | "kind"));
    let goes_on = indentation(next) > margin && key(next).is_some() && !begins_anew(next);
    ensure!(
        is_boundary || begins_anew(stray) || !goes_on,
        "line {} interrupts an object's YAML",
        cursor.line
    );
    Ok(())
}

/// What aliases may add is bounded by the document's own size, so no small file can take long.
fn yaml<T: Reduced>(document: &str) -> Result<Manifest<T>, Box<serde_saphyr::Error>> {
    let size = document.len() + 1024;
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_events: 4 * size,
            max_nodes: 2 * size,
            max_total_scalar_bytes: 16 * size,
            max_depth: MAX_DEPTH,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: size.min(1 << 20) },
        strict_booleans: true,
        // An unquoted hash such as `5e79812` must not make the whole file unreadable.
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options(document, options).map_err(Box::new)
}
