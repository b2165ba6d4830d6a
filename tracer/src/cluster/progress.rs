//! What each node is doing, on standard error: one changing line on a terminal, and otherwise a line for each step.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar};

use crate::render::{self, clean};

#[derive(Default)]
pub struct Progress {
    screen: MultiProgress,
    lines: RefCell<BTreeMap<String, ProgressBar>>,
}

impl Progress {
    pub fn node(&self, node: &str, step: &str) {
        if self.screen.is_hidden() || render::is_quiet() {
            return render::progress(format_args!("{node}: {step}"));
        }
        let mut lines = self.lines.borrow_mut();
        let line = lines.entry(node.to_owned()).or_insert_with(|| {
            let line = self.screen.add(ProgressBar::new_spinner());
            line.enable_steady_tick(Duration::from_millis(120));
            line
        });
        line.set_message(clean(&format!("{node}: {step}")).into_owned());
    }

    /// Removes the node's line.
    pub fn done(&self, node: &str) {
        self.lines.borrow_mut().remove(node).inspect(|line| line.finish_and_clear());
    }

    /// A line that stays.
    pub fn say(&self, message: &str) {
        self.screen.suspend(|| render::progress(message));
    }

    pub fn warn(&self, message: &str) {
        self.screen.suspend(|| render::warn(message));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.lines.get_mut().values().for_each(ProgressBar::finish_and_clear);
    }
}
