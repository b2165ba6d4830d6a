//! Seeded rounds of random conversations over random wires. What the sockets saw decides each flow's truth
//! (see [`truth`]), and podpath's verdicts are held against that (see [`check`]).
//!
//! | Variable | Effect |
//! |---|---|
//! | `PODPATH_SOCKETS_FLOWS` | About this many flows in all. |
//! | `PODPATH_SOCKETS_SEED` | The first round's seed. Each further round takes the next. |
//! | `PODPATH_SOCKETS_ROUNDS` | Only this many of the rounds; 1 repeats a single seed. |
//! | `PODPATH_SOCKETS_JOBS` | How many rounds run at once. |
//! | `PODPATH_SOCKETS_KEEP` | A folder in which each round leaves its recordings and a `truth.json`. |
//! | `PODPATH_SOCKETS_REPLAY` | Such a folder, or one round of it: check these rounds, and send nothing. |
//! | `PODPATH_SOCKETS_EXAMPLES` | How many flows to print of each kind of mistake. |

mod check;
mod conversation;
mod endpoint;
mod network;
mod round;
mod truth;

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use podpath_lab::in_parallel;

use check::Tally;
use network::WireKind;
use round::Round;

fn setting<T: FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(format!("PODPATH_SOCKETS_{name}")).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("PODPATH_SOCKETS_{name} cannot be `{text}`")))
}

#[test]
fn verdicts_agree_with_the_sockets() -> Result<()> {
    let tally = match setting::<PathBuf>("REPLAY") {
        Some(folder) => replay(&folder)?,
        None if crate::has_wire() => play()?,
        None => return Ok(()),
    };
    println!("{}", tally.show(setting("EXAMPLES").unwrap_or(2)));
    tally.assert_no_mistake()?;
    // One round alone may be lopsided.
    if setting::<usize>("ROUNDS").is_none() && setting::<PathBuf>("REPLAY").is_none() {
        tally.assert_varied()?;
    }
    Ok(())
}

fn play() -> Result<Tally> {
    let flows: usize = setting("FLOWS").unwrap_or(720);
    // Even a short run has every kind of wire.
    let size = (flows / WireKind::ALL.len()).clamp(50, 250);
    let first: u64 = setting("SEED").unwrap_or(0);
    let rounds = setting("ROUNDS").unwrap_or(flows.div_ceil(size).max(WireKind::ALL.len()));
    let keep: Option<PathBuf> = setting("KEEP");
    let tally = each((first..).take(rounds).collect(), |seed| {
        let scratch = tempfile::tempdir()?;
        let folder = keep.as_deref().unwrap_or(scratch.path()).join(format!("seed-{seed}"));
        let (round, live) = Round::play(seed, size, &folder).with_context(|| format!("seed {seed}"))?;
        check::round(&round, &folder, &live)
    })?;
    println!(
        "To repeat a round: PODPATH_SOCKETS_FLOWS={flows} PODPATH_SOCKETS_ROUNDS=1 PODPATH_SOCKETS_SEED=…"
    );
    Ok(tally)
}

/// The live verdicts of a saved round are another podpath's, so they are not checked.
fn replay(corpus: &Path) -> Result<Tally> {
    let mut folders = vec![corpus.to_owned()];
    for entry in corpus.read_dir().with_context(|| format!("cannot read {}", corpus.display()))? {
        folders.push(entry?.path());
    }
    folders.retain(|folder| folder.join(round::TRUTH_FILE).exists());
    ensure!(!folders.is_empty(), "{} holds no round", corpus.display());
    each(folders, |folder| check::round(&Round::load(&folder)?, &folder, &[]))
}

/// A round mostly waits, so several run at once.
fn each<T: Send>(rounds: Vec<T>, check: impl Fn(T) -> Result<Tally> + Sync) -> Result<Tally> {
    let (queue, total) = (Mutex::new(rounds.into_iter()), Mutex::new(Tally::default()));
    let next = || queue.lock().expect("the queue").next();
    in_parallel::<_, _, ()>(0..setting("JOBS").unwrap_or(4), |_| {
        while let Some(round) = next() {
            let tally = check(round).unwrap_or_else(|error| Tally::broken(&error));
            total.lock().expect("the tally").add(tally);
        }
        Ok(())
    })?;
    Ok(total.into_inner()?)
}
