//! `podpath redact`. Needs no root.

mod checks;
mod files;
mod golden;
mod objects;
mod search;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};

use podpath_lab::Finished;
use podpath_tests::pair::plain;
use serde_json::json;
use tempfile::TempDir;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

/// The arguments may be of different types.
#[macro_export]
macro_rules! podpath {
    ($($argument:expr),* $(,)?) => {
        $crate::run(&[$(std::ffi::OsStr::new(&$argument)),*])
    };
}

fn run(arguments: &[&OsStr]) -> Finished {
    plain().run(None, arguments).unwrap()
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

/// An owner's machine. Its key is fixed, so that no replacement equals an original by chance.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(tempfile::tempdir().unwrap());
        site.file("site.key", json!({"podpath_key": 1, "secret": "5e".repeat(32)}).to_string());
        site
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    fn try_redact(&self, inputs: &[impl AsRef<OsStr>], folder: &str) -> Finished {
        let (folder, key) = (self.path(folder), self.path("site.key"));
        let flags = ["redact".as_ref(), "-w".as_ref(), folder.as_os_str(), "--key".as_ref(), key.as_os_str()];
        run(&flags.into_iter().chain(inputs.iter().map(AsRef::as_ref)).collect::<Vec<_>>())
    }

    #[track_caller]
    fn redact(&self, inputs: &[impl AsRef<OsStr>], folder: &str) -> PathBuf {
        let run = self.try_redact(inputs, folder);
        assert!(run.status.success() && !run.stderr.contains("verdict"), "{}", run.stderr);
        self.path(folder)
    }

    fn restore(&self, answer: &str) -> String {
        let run =
            podpath!("redact", "--key", self.path("site.key"), "--restore", self.file("answer", answer));
        assert!(run.status.success(), "{run:?}");
        run.stdout
    }
}
