//! Reads support bundles as snapshots and Kubernetes objects. `docs/bundles.md` lists what is read.
//!
//! [`walk`] goes through a folder or an archive. [`Bundles`] keeps the files that are a known command's output, and
//! makes a [`Node`] of each host's.

mod archive;
mod bundles;
mod layout;
mod listed_names;
mod node;
mod output;
mod transcript;

pub use archive::{Visitor, is_archive, visited_path, walk, walk_stream};
pub use bundles::{Bundles, Contents};
pub use node::Node;
