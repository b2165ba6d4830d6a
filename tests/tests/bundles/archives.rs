//! Archives as the real tools pack them, cut short, and made to do harm. Needs no root.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use podpath_tests::pair::{assert_refused, list, plain};

use crate::measured::copy;
use crate::{doctor, findings, fixture, run};

fn shell(folder: &Path, script: &str) -> Result<()> {
    let output = Command::new("sh").args(["-ec", script]).current_dir(folder).output()?;
    assert!(output.status.success(), "{script}: {output:?}");
    Ok(())
}

/// The tar crate would refuse some of these names.
fn header(name: &str, kind: tar::EntryType, size: u64) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_cksum();
    header.as_bytes().to_vec()
}

fn write_gzip(path: &Path, mut content: impl Read) -> Result<()> {
    let mut encoder = GzEncoder::new(File::create(path)?, Compression::default());
    io::copy(&mut content, &mut encoder)?;
    Ok(encoder.finish()?.flush()?)
}

#[test]
fn every_kind_of_archive_gives_what_its_folder_gives() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let expected = doctor(&[copy("nft/rancher", folder.path())?])?;
    shell(
        folder.path(),
        "mkdir packed; for end in tar tar.gz txz tar.bz2 tar.zst; do tar -caf packed/a.$end ./node-1-*; done
         tar --format=pax -czf packed/pax ./node-1-*; python3 -m zipfile -c packed/a.zip node-1-*
         cd packed; tar -cf nested.tar a.tar.gz; python3 -m zipfile -c nested.zip a.txz; mkdir folder; cp a.zip folder",
    )?;
    for archive in fs::read_dir(folder.path().join("packed"))?.flatten() {
        let result = run("doctor -o json", &[archive.path()])?;
        assert_eq!((&result.json()?, result.stderr.as_str()), (&expected, ""), "{archive:?}");
    }
    Ok(())
}

#[test]
fn an_archive_that_is_cut_short_gives_its_whole_files_and_a_warning() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let whole = findings(&doctor(&[copy("nft/rancher", folder.path())?])?);
    shell(
        folder.path(),
        "seq 100000 > $(echo node-1-*)/z.log; tar --sort=name -cf a.tar node-1-*; gzip -k a.tar",
    )?;
    for name in ["a.tar", "a.tar.gz"] {
        let (bytes, cut) = (fs::read(folder.path().join(name))?, folder.path().join(format!("cut-{name}")));
        for length in (1..16).map(|step| step * step * step * bytes.len() / 4096) {
            fs::write(&cut, &bytes[..length])?;
            let result = run("doctor -o json", &[&cut])?;
            let found = findings(&result.json()?);
            assert!(
                result.status.code() == Some(2) || result.stderr.contains("cut short"),
                "{length}: {result:?}"
            );
            assert!(found.iter().all(|it| whole.contains(it)), "{length}: {result:?}");
            assert!(length < bytes.len() / 2 || found == whole, "{length}: {result:?}");
        }
    }
    Ok(())
}

#[test]
fn an_archive_past_a_limit_is_refused_under_a_memory_cap() -> Result<()> {
    use tar::EntryType::{GNULongName, Regular};
    let folder = tempfile::tempdir()?;
    let (path, zeros) = (folder.path().join("bomb.tar.gz"), || io::repeat(0).take(2 << 20));
    let capped = plain().through("prlimit", &["--data=104857600"]);
    let refuses =
        |words| capped.run(None, &["doctor".as_ref(), path.as_os_str()]).map(|it| assert_refused(&it, words));
    for (name, kind, size, words) in [
        ("node/big.log", Regular, 7 << 30, &["unpacks to more than 1.0 GiB"]),
        ("node/networking/iptablessave", Regular, 300 << 20, &["larger than 256"]),
        ("node/networking/iptablessave", Regular, 200 << 20, &["the rules, routes and objects take more"]),
        ("././@LongLink", GNULongName, 1 << 30, &["name and attributes"]),
    ] {
        write_gzip(&path, header(name, kind, size).chain(zeros()))?;
        refuses(words)?;
    }
    let many = header("node/x", Regular, 0).repeat(1000);
    let frame = zstd::encode_all(many.as_slice(), 1)?;
    fs::write(&path, frame.repeat(501))?;
    refuses(&["more than 500000 files"])
}

#[test]
fn nothing_is_written_or_read_by_an_archives_own_paths() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (outside, archive) = (folder.path().join("outside.podpath"), folder.path().join("a.tar.gz"));
    let mut recording = fs::read(fixture("golden/lab-wrong-vni/node-a.podpath"))?;
    let mut bytes =
        header(&format!("../../..{}", outside.display()), tar::EntryType::Regular, recording.len() as u64);
    recording.resize(recording.len().next_multiple_of(512) + 1024, 0);
    bytes.extend(recording);
    write_gzip(&archive, bytes.as_slice())?;
    assert!(!list(&run("report -o json", &[&archive])?.json()?["flows"]).is_empty());
    assert!(!outside.exists());

    let rules = fixture("bundles/nft/rancher/networking/iptablessave");
    shell(
        folder.path(),
        &format!("mkdir networking; ln -s {} networking; tar -cf b.tar networking", rules.display()),
    )?;
    assert_refused(&run("doctor", &[folder.path().join("b.tar")])?, &["no node's routes or rules"]);
    Ok(())
}

#[test]
fn report_and_doctor_read_a_checks_folder_as_an_archive() -> Result<()> {
    let folder = tempfile::tempdir()?;
    for case in ["released/check", "golden/canal-incident"] {
        let (run_folder, archive) = (fixture(case), folder.path().join("run.tar.gz"));
        shell(folder.path(), &format!("tar -czf run.tar.gz -C {} {case}", fixture("").display()))?;
        for command in ["report -o junit", "doctor -o json"] {
            let (plain, packed) = (run(command, &[&run_folder])?, run(command, &[&archive])?);
            let answer = |text: &str, path: &Path| text.replace(&*path.to_string_lossy(), "");
            assert_eq!(plain.status.code(), packed.status.code(), "{packed:?}");
            assert_ne!(plain.status.code(), Some(2), "{plain:?}");
            assert_eq!(answer(&plain.stdout, &run_folder), answer(&packed.stdout, &archive));
        }
    }
    copy("nft/rancher", folder.path())?;
    shell(folder.path(), "tar -czf bundle.tar.gz node-1-*")?;
    assert_refused(&run("report", &[folder.path().join("bundle.tar.gz")])?, &["podpath doctor"]);
    Ok(())
}
