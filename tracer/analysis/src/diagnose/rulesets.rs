//! Parses a snapshot's rules only when a verdict needs them, and then only what differs from one that is parsed.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, Weak};

use super::steering::SteeringCache;
use crate::consistency::Profiles;
use podpath_netfilter::Ruleset;
use podpath_recording::{NetnsId, Snapshot};

/// One verdict may need this many, whatever their size.
const MIN_KEPT: usize = 4;
const MAX_KEPT: usize = 64;
/// In rules, of which each takes about 700 bytes.
const MAX_KEPT_SIZE: usize = 200_000;

struct Parsed {
    snapshot: Weak<Snapshot>,
    netns: NetnsId,
    /// Tells namespaces of several nodes apart, which may have the same number.
    macs: Vec<String>,
    rules: Rc<Ruleset>,
    /// Without what it took over.
    size: usize,
}

#[derive(Default)]
pub struct Rulesets {
    /// The last used comes first.
    kept: RefCell<Vec<Parsed>>,
    pub(super) steering: SteeringCache,
    pub profiles: Profiles,
}

impl Rulesets {
    pub fn of(&self, snapshot: &Arc<Snapshot>) -> Option<Rc<Ruleset>> {
        let mut kept = self.kept.borrow_mut();
        if let Some(position) = kept.iter().position(|it| it.snapshot.as_ptr() == Arc::as_ptr(snapshot)) {
            kept[..=position].rotate_right(1);
            return Some(kept[0].rules.clone());
        }
        let macs: Vec<String> = snapshot.links.iter().take(4).filter_map(|link| link.mac.clone()).collect();
        let of_namespace = kept.iter().filter(|it| it.netns == snapshot.netns);
        let earlier = of_namespace.min_by_key(|it| (it.rules.tables().next().is_none(), it.macs != macs));
        let earlier = earlier.map(|it| &*it.rules);
        let rules = Rc::new(Ruleset::from_firewall_reusing(snapshot.firewall.as_ref()?, earlier));
        let (netns, size) = (snapshot.netns, rules.size_beside(earlier));
        kept.retain(|it| it.snapshot.strong_count() > 0 || it.netns != netns);
        kept.insert(
            0,
            Parsed { snapshot: Arc::downgrade(snapshot), netns, macs, rules: rules.clone(), size },
        );
        let mut total = 0;
        let fitting = kept.iter().take_while(|it| {
            total += it.size;
            total <= MAX_KEPT_SIZE
        });
        let count = fitting.count().clamp(MIN_KEPT, MAX_KEPT);
        kept.truncate(count);
        Some(rules)
    }

    /// Gives up what belongs to snapshots that are gone, but for rules that the node's next snapshot can take over.
    pub fn forget(&mut self, node: NetnsId) {
        let kept = self.kept.get_mut();
        let spare = kept.iter().find(|it| it.netns == node && it.rules.tables().next().is_some());
        let spare = spare.map(|it| Rc::as_ptr(&it.rules));
        kept.retain(|it| it.snapshot.strong_count() > 0 || Some(Rc::as_ptr(&it.rules)) == spare);
        self.steering = SteeringCache::default();
        self.profiles.forget();
    }
}
