//! Changes to a ruleset, so that a fix can be replayed before anyone runs it.

use std::sync::Arc;

use super::identity::words_hash;
use super::op::Op;
use super::{Backend, Chain, Family, RuleRef, Ruleset, Table, parse};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RuleEdit {
    pub backend: Backend,
    pub family: Family,
    pub table: String,
    pub chain: String,
    pub action: EditAction,
    /// The text of the rule at the action's position. If other rules came or went, the edit follows that rule.
    pub anchor: Option<String>,
}

/// Positions count from 1.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum EditAction {
    /// Without a position, at the end. `text` has the matches and the verdict, in the backend's own words.
    Insert { position: Option<usize>, text: String },
    /// Without a position, the chain's policy becomes accept.
    Delete { position: Option<usize> },
}

impl RuleEdit {
    /// Before that rule, or at the end of the chain whose policy it is.
    pub fn insert(before: &RuleRef, text: impl Into<String>) -> Self {
        Self::beside(before, EditAction::Insert { position: before.index, text: text.into() })
    }

    pub fn delete(rule: &RuleRef) -> Self {
        Self::beside(rule, EditAction::Delete { position: rule.index })
    }

    /// In another chain of that rule's table.
    pub fn in_chain(beside: &RuleRef, chain: &str, action: EditAction) -> Self {
        Self { chain: chain.to_owned(), anchor: None, ..Self::beside(beside, action) }
    }

    fn beside(rule: &RuleRef, action: EditAction) -> Self {
        let (table, chain, anchor) =
            (rule.table.clone(), rule.chain.clone(), rule.index.map(|_| rule.text.clone()));
        Self { backend: rule.backend, family: rule.family, table, chain, action, anchor }
    }

    fn apply(&self, table: &mut Table) -> Option<()> {
        table.chain(&self.chain)?;
        let id = table.chain_id(&self.chain);
        let index = |chain: &Chain, position: usize| match &self.anchor {
            Some(text) => chain.find(position, text),
            None => position.checked_sub(1).filter(|&index| index <= chain.rules.len()),
        };
        match &self.action {
            EditAction::Insert { position, text } => {
                let at =
                    position.map_or(Some(table[id].rules.len()), |position| index(&table[id], position))?;
                let rule = parse::rule(table, &self.chain, text)?;
                let may_jump = rule.ops.iter().any(|op| match op {
                    Op::Verdict(verdict) => verdict.target().is_some(),
                    other => matches!(other, Op::VerdictMap(..)),
                });
                table[id].rules.insert(at, rule);
                if may_jump {
                    table.check_nesting().ok()?;
                }
            }
            EditAction::Delete { position: Some(position) } => {
                let at = index(&table[id], *position).filter(|&at| at < table[id].rules.len())?;
                table[id].rules.remove(at);
            }
            EditAction::Delete { position: None } => table[id].base.as_mut()?.drops = false,
        }
        Some(())
    }
}

impl Ruleset {
    /// A copy with these edits, in their order. `None` if one names a table, a chain or a rule that is not there.
    pub fn edited<'a>(&self, edits: impl IntoIterator<Item = &'a RuleEdit>) -> Option<Self> {
        let mut tables = self.tables.clone();
        for edit in edits {
            let table =
                tables.iter_mut().find(|table| table.key() == (edit.backend, edit.family, &edit.table))?;
            edit.apply(Arc::make_mut(table))?;
        }
        let (ipsets, gaps, premises) = (self.ipsets.clone(), self.gaps.clone(), self.premises.clone());
        Some(Self { tables, ipsets, gaps, premises, derived: self.derived.for_edited_copy() })
    }

    /// Whether it has this rule, or this policy, of another snapshot of the same namespace.
    pub fn has(&self, rule: &RuleRef) -> bool {
        self.table_of(rule).and_then(|table| table.chain(&rule.chain)).is_some_and(|chain| match rule.index {
            Some(position) => chain.find(position, &rule.text).is_some(),
            None => chain.base.as_ref().is_some_and(|base| base.text == rule.text),
        })
    }
}

impl Chain {
    /// The index of the rule with this text that is nearest to the position.
    fn find(&self, position: usize, text: &str) -> Option<usize> {
        let wanted = words_hash(text);
        let alike = self.rules.iter().enumerate().filter(|(_, rule)| words_hash(&rule.text) == wanted);
        alike.map(|(index, _)| index).min_by_key(|index| (index + 1).abs_diff(position))
    }
}
