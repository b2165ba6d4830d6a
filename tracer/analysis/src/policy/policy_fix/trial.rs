//! Merges the openings of all flows into manifests, and evaluates those as they will be printed.

use std::collections::BTreeMap;

use super::manifest::{Manifest, Scope};
use super::opening::Opening;
use crate::kubernetes::Objects;
use crate::policy::reach::{Evaluator, Reach};
use crate::prose::list;

/// Those that override a Deny come first, so that their warning does.
pub fn manifests<'a>(openings: impl IntoIterator<Item = &'a Opening>, scope: Scope) -> Vec<Manifest<'a>> {
    let mut by_place = BTreeMap::<_, Vec<_>>::new();
    openings.into_iter().for_each(|opening| by_place.entry(&opening.place).or_default().push(opening));
    let each = by_place.into_iter().map(|(place, openings)| Manifest::new(place, openings, scope));
    let mut manifests: Vec<_> = each.collect();
    manifests.sort_by_key(|manifest| manifest.openings.iter().all(|opening| opening.overrides.is_empty()));
    manifests
}

/// What applying some manifests together would do.
pub struct Trial {
    /// Where a flow is still not known to be allowed, each as a clause.
    pub doubts: Vec<String>,
}

impl Trial {
    pub fn of(manifests: &[Manifest<'_>], objects: &Objects) -> Self {
        let Some(after) = Manifest::applied(manifests, objects) else {
            return Self { doubts: vec!["the manifests are not valid".to_owned()] };
        };
        let evaluator = Evaluator::new(&after);
        let openings = manifests.iter().flat_map(|manifest| &manifest.openings);
        let checks = openings.filter_map(|opening| opening.probe.run(&evaluator));
        let mut doubts: Vec<_> = (checks.filter(|check| check.result != Reach::Allowed))
            .map(|check| match check.unknown {
                Some(unknown) => unknown.to_string(),
                None => format!("{} still denies it, on {}", check.decided_by(), check.at),
            })
            .collect();
        doubts.sort();
        doubts.dedup();
        Self { doubts }
    }

    /// For the comment above the manifests.
    pub fn remarks(&self) -> Vec<String> {
        Vec::from_iter(
            (!self.doubts.is_empty())
                .then(|| format!("WARNING: This may not be enough: {}.", list(&self.doubts, 3))),
        )
    }
}
