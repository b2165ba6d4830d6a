//! What is read and written: the key, files that are not understood, and failures.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};

use podpath_tests::pair::assert_refused;

use crate::{Site, files_in, fixture, podpath};

fn recording() -> Vec<u8> {
    fs::read(fixture("refused-at-once/node-a.podpath")).unwrap()
}

#[test]
fn a_new_key_is_private_beside_the_result_and_its_own() {
    let site = Site::new();
    let input = site.file("in/node.podpath", recording());
    let results = ["one", "two"].map(|name| {
        let run = podpath!("redact", input, "-w", site.path(&format!("{name}/")));
        let key = site.path(&format!("{name}.key"));
        assert!(run.stdout.contains(&key.display().to_string()), "{run:?}");
        assert_eq!(fs::metadata(key).unwrap().permissions().mode() & 0o777, 0o600);
        let [file] = &files_in(&site.path(name))[..] else { panic!("{run:?}") };
        fs::read(file).unwrap()
    });
    assert_ne!(results[0], results[1]);
    assert_eq!(fs::read(input).unwrap(), recording());
}

#[test]
fn a_key_is_never_in_the_result_and_never_replaces_another_file() {
    let site = Site::new();
    let input = site.file("node.podpath", recording());
    fs::create_dir(site.path("out")).unwrap();
    symlink("out", site.path("link")).unwrap();
    for key in ["out/key", "link/key", "new/../out/key"] {
        assert_refused(
            &podpath!("redact", input, "-w", site.path("out"), "--key", site.path(key)),
            &["outside"],
        );
    }
    assert_refused(&podpath!("redact", input, "-w", site.path("out"), "--key", input), &["is not a key"]);
    assert_refused(
        &podpath!("redact", "--restore", input, "--key", site.path("absent")),
        &["cannot read the key"],
    );
    assert_eq!((fs::read(input).unwrap(), files_in(&site.path("out")).len()), (recording(), 0));
}

#[test]
fn what_is_not_understood_is_named_and_left_out() {
    let site = Site::new();
    site.file("in/node.podpath", recording());
    let others = ["in/notes.txt", "in/values.yaml", "in/logs/kubelet.log", "node.pcap"]
        .map(|it| site.file(it, "acme: 1"));
    let run = site.try_redact(&[site.path("in"), others[3].clone(), site.path("site.key")], "shared");
    for name in ["notes.txt", "values.yaml", "logs", "node.pcap", "site.key"] {
        assert!(run.stderr.contains(&format!("{name} is left out")), "{run:?}");
    }
    assert_eq!((run.status.code(), files_in(&site.path("shared")).len()), (Some(0), 1));
    let nothing = site.try_redact(&others[..1], "empty");
    assert!(nothing.status.code() == Some(2) && nothing.stderr.contains("nothing to redact"), "{nothing:?}");
}

#[test]
fn a_record_of_an_unknown_kind_is_not_passed_on() {
    let site = Site::new();
    let later = [zstd::decode_all(&recording()[..]).unwrap(), b"\x63\x04\0\0\0acme".to_vec()].concat();
    let run =
        site.try_redact(&[site.file("node.podpath", zstd::encode_all(&later[..], 1).unwrap())], "shared");
    assert!(run.stderr.contains("1 record of an unknown kind"), "{run:?}");
    let result = zstd::decode_all(fs::File::open(&files_in(&site.path("shared"))[0]).unwrap()).unwrap();
    assert!(!result.windows(4).any(|bytes| bytes == b"acme"));
}

#[test]
fn after_a_failure_there_is_no_result_and_the_key_is_unchanged() {
    let site = Site::new();
    let good = site.file("good.podpath", recording());
    let damaged = [zstd::decode_all(&recording()[..]).unwrap(), vec![0; 9]].concat();
    let bad = [
        (site.file("damaged.podpath", zstd::encode_all(&damaged[..], 1).unwrap()), "damaged"),
        (site.file("cut.json", r#"{"kind": "List", "items": [{"#), "cut short"),
        (site.file("check/check.json", "[1]"), "check.json"),
        (site.path("absent"), "No such file"),
    ];
    let state = || (files_in(&site.path("")), fs::read(site.path("site.key")).unwrap());
    let before = state();
    for (input, cause) in &bad {
        assert_refused(&site.try_redact(&[&good, input], "new/shared"), &[cause]);
    }
    assert_refused(&site.try_redact(&[&good], "check"), &["not empty"]);
    let unwritable = podpath!("redact", good, "-w", site.path("shared"), "--key", site.path("absent/key"));
    assert_refused(&unwritable, &["cannot write the key"]);
    assert!(state() == before);
}
