//! Files with parts that only a later release knows.

use std::path::Path;

use anyhow::Result;
use podpath_tests::pair::{assert_refused, list, plain};

use crate::{Parts, report};

#[test]
fn records_of_unknown_kinds_are_skipped_with_one_warning() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let known = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/released/every-record.podpath");
    let mut parts = Parts::of(&known)?;
    parts.frames.splice(2..2, [(99, b"{}".to_vec()), (200, vec![0xff; 100_000])]);
    let later = parts.write(folder.path().join("later.podpath"))?;
    let warnings = |stderr: &str| stderr.matches("later.podpath has 2 records of an unknown kind").count();

    let (expected, run) = (report(&[&known])?, report(&[&later])?);
    assert_eq!((run.status, warnings(&run.stderr)), (expected.status, 1), "{run:?}");
    assert!(!list(&expected.json()?["flows"]).is_empty());
    assert_eq!(run.json()?["flows"], expected.json()?["flows"]);

    let inspect = |file: &Path| plain().run(None, &["inspect", &file.to_string_lossy()]);
    let (expected, run) = (inspect(&known)?, inspect(&later)?);
    assert_eq!((run.status.code(), warnings(&run.stderr)), (Some(0), 1), "{run:?}");
    assert_eq!(run.stdout, expected.stdout);

    parts.frames.insert(2, (0, Vec::new()));
    assert_refused(&report(&[&parts.write(later)?])?, &["damaged"]);
    Ok(())
}
