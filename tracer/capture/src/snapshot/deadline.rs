//! How long podpath waits for the rule tools.

use std::fmt::Display;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::nftables;
use podpath_recording::Firewall;

pub const KEPT_CHANGING: &str = "the rules kept changing while it read them";

/// For one reading of a namespace's rules, however many tools, copies and tables it tries.
const TIME_LIMIT: Duration = Duration::from_secs(20);
const TIME_TO_SAY_SO: Duration = Duration::from_secs(3);

/// Ends every reading of rules, now and later, from any thread.
#[derive(Clone, Default)]
pub struct Cutoff(Arc<OnceLock<Instant>>);

impl Cutoff {
    pub fn set_after(&self, grace: Duration) {
        self.0.get_or_init(|| Instant::now() + grace);
    }

    pub(super) fn has_passed(&self) -> bool {
        self.0.get().is_some_and(|&cutoff| cutoff <= Instant::now())
    }
}

#[derive(Clone)]
pub struct Deadline {
    began: Instant,
    cutoff: Cutoff,
}

impl Deadline {
    pub fn start(cutoff: Cutoff) -> Self {
        Self { began: Instant::now(), cutoff }
    }

    /// Fails once the time is up. The first long wait of the process gets a line on standard error.
    pub fn keep_waiting(&self, tool: impl Display) -> io::Result<()> {
        static HAS_SAID: AtomicBool = AtomicBool::new(false);
        let (waited, limit) = (self.began.elapsed(), TIME_LIMIT.as_secs());
        if self.cutoff.has_passed() {
            return Err(io::Error::other(Firewall::CUT_OFF));
        }
        if waited >= TIME_LIMIT {
            return Err(io::Error::other(format!("it did not finish within {limit} s")));
        }
        if waited >= TIME_TO_SAY_SO && !HAS_SAID.swap(true, Ordering::Relaxed) {
            log::warn!("waiting for {tool} to print the rules, for at most {limit} s");
        }
        Ok(())
    }
}

/// A tool that reads nf_tables starts again at each commit. Where commits come faster than it reads, it never ends.
pub struct Commits {
    began: Instant,
    generation: u32,
}

impl Commits {
    /// So many commits in so much time are a reason to give up, which leaves time to read the small tables.
    const TOO_MANY: [(u32, Duration); 2] = [(8, Duration::from_secs(2)), (3, Duration::from_secs(8))];

    pub fn from_now() -> Option<Self> {
        Some(Self { began: Instant::now(), generation: nftables::generation()? })
    }

    pub fn keep_waiting(&self) -> io::Result<()> {
        let limits = Self::TOO_MANY.iter().filter(|(_, time)| self.began.elapsed() >= *time);
        let Some(limit) = limits.map(|&(commits, _)| commits).min() else { return Ok(()) };
        match nftables::generation() {
            Some(now) if now.wrapping_sub(self.generation) >= limit => Err(io::Error::other(KEPT_CHANGING)),
            _ => Ok(()),
        }
    }
}
