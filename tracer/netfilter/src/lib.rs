//! iptables and nftables dumps → one rule model → replay.
//!
//! [`Ruleset::replay`] says what the rules do with a packet, and [`blame`] names the rule behind a drop that
//! the kernel reported. Neither guesses: where a match can't be decided, they give every possible ending.

mod bits;
mod blame;
mod edit;
mod files;
mod identity;
mod load;
mod model;
mod nesting;
mod op;
mod outcome;
mod parse;
mod query;
mod replay;
mod reuse;
mod saved;
mod set;
mod steering;

pub use blame::{Basis, Blame, ObservedDrop, blame};
pub use edit::{EditAction, RuleEdit};
pub use files::SavedFile;
pub use model::{Backend, Chain, Family, HookPoint, Rule, Ruleset, Table};
pub use outcome::{Action, Decision, Ending, RejectWith, Replay, RuleRef, RuleStep, SeenPacket};
pub use parse::routes::{parse_routes, parse_routes_of};
pub use parse::{IptablesOutput, nft_json_as_text};
pub use query::{Query, Tracking, Way};
pub use replay::{NatKind, Translation};
pub use saved::{decode, read_saved};
pub use steering::{MarkWrite, ObservedPass, SteeringRule, SteeringRules};
