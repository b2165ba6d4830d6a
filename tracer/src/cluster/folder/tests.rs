//! A pruned folder must print what the whole one prints, and lack what has nothing to do with it.

use podpath_analysis::diagnose::Limits;
use serde_json::json;

use super::*;
use crate::inputs::SavedRun;
use crate::render::{self, FixScope, Format, Options};

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures")
}

/// A namespace that no recording knows.
fn bystanders() -> Vec<String> {
    let metadata = json!({"namespace": "bystander", "name": "payroll", "labels": {"app": "payroll"}});
    let objects = [
        json!({"kind": "Namespace", "metadata": {"name": "bystander"}}),
        json!({"kind": "Pod", "metadata": metadata, "status": {"phase": "Pending"}}),
        json!({"kind": "Service", "metadata": metadata, "spec": {"clusterIP": "None", "selector": {"app": "payroll"}}}),
        json!({"kind": "NetworkPolicy", "metadata": metadata, "spec": {"podSelector": {}}}),
    ];
    objects.iter().map(ToString::to_string).collect()
}

/// None for a case without objects. One without a log is a passive check, in which every flow counts.
fn as_check(case: &Path) -> Result<Option<(Folder, Log)>> {
    let (inputs, folder) = (Inputs::find(&[case.to_owned()], &[])?, Folder::new(None)?);
    let Some(objects) = inputs.objects.first() else { return Ok(None) };
    let saved = SavedObject::all_in(&read_saved(objects)?)?;
    let manifests = saved.iter().filter_map(SavedObject::manifest).map(|manifest| manifest.to_string());
    folder.save_objects(&manifests.chain(bystanders()).collect::<Vec<_>>())?;
    for (number, recording) in inputs.recordings.iter().enumerate() {
        folder.save_recording(&number.to_string(), &fs::read(recording)?)?;
    }
    let log = log(case)?.unwrap_or(Log { passive: true, ..Log::default() });
    folder.save_log(&log)?;
    Ok(Some((folder, log)))
}

/// The page has the manifests of `-o fix` too.
fn printed(folder: &Folder, log: &Log) -> Result<Vec<String>> {
    let run = Inputs::find(std::slice::from_ref(&folder.path), &[])?
        .analyse()?
        .graded(log.clone(), Limits::default());
    let (check, objects) = (run.check.context("no result")?, std::sync::Arc::new(run.objects));
    let forms = [(Format::Text, FixScope::Source), (Format::Json, FixScope::Source)];
    let pages = [(Format::Html, FixScope::Source), (Format::Html, FixScope::Port)];
    let print = |(format, fix_scope)| {
        let options = Options { verbose: true, fix_scope, objects: objects.clone(), ..Options::default() };
        let mut out = Vec::new();
        render::check::write(format, &check, run.report.clone(), options, &mut out)?;
        Ok(String::from_utf8(out)?)
    };
    forms.into_iter().chain(pages).map(print).collect()
}

fn is_pruned_without_loss(case: &Path) -> Result<bool> {
    let Some((folder, log)) = as_check(case)? else { return Ok(false) };
    let before = printed(&folder, &log)?;
    let has_one_policy =
        fs::read_to_string(folder.path.join(OBJECTS))?.matches("NetworkPolicy\"").count() == 1;
    folder.prune_objects(&log)?;
    ensure!(printed(&folder, &log)? == before, "{} prints another answer", case.display());
    let kept = fs::read_to_string(folder.path.join(OBJECTS))?;
    // The cluster's only policy shows that the policies were saved, and so that another one was deleted.
    let is_witness =
        |line: &str| has_one_policy && (line.contains("NetworkPolicy") || line.contains("Namespace"));
    let is_needless =
        |line: &&str| (line.contains("bystander") && !is_witness(line)) || line.contains("\"images\"");
    let needless: Vec<&str> = kept.lines().filter(is_needless).collect();
    ensure!(needless.is_empty(), "{} keeps {needless:?}", case.display());
    Ok(true)
}

#[test]
fn every_golden_case_prints_the_same_with_fewer_objects() -> Result<()> {
    let mut cases: Vec<PathBuf> =
        fixtures().join("golden").read_dir()?.flatten().map(|it| it.path()).collect();
    cases.retain(|case| case.is_dir());
    cases.push(fixtures().join("released/check"));
    let results: Vec<Result<bool>> = std::thread::scope(|scope| {
        let halves = cases.chunks(cases.len().div_ceil(2));
        let threads = halves
            .map(|half| scope.spawn(|| half.iter().map(|it| is_pruned_without_loss(it)).collect::<Vec<_>>()));
        threads.collect::<Vec<_>>().into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let errors: Vec<String> =
        results.iter().filter_map(|it| Some(format!("{:#}", it.as_ref().err()?))).collect();
    assert!(errors.is_empty(), "{errors:#?}");
    assert!(results.iter().flatten().filter(|has_objects| **has_objects).count() > 100);
    Ok(())
}

#[test]
fn a_baseline_misses_no_policy_that_was_left_out_and_notices_a_new_one() -> Result<()> {
    let [(whole, log), (pruned, _)] =
        [(); 2].map(|()| as_check(&fixtures().join("released/check")).unwrap().unwrap());
    pruned.prune_objects(&log)?;
    let changes = |now: &Folder, before: &Folder, more: &[PathBuf]| {
        let mut run = Inputs::find(std::slice::from_ref(&now.path), more)?
            .analyse()?
            .graded(log.clone(), Limits::default());
        run.compare(SavedRun::read(Some(&before.path), Limits::default())?.as_ref());
        anyhow::Ok(
            run.report
                .baseline
                .into_iter()
                .flat_map(|it| it.changes)
                .map(|it| it.subject)
                .collect::<Vec<_>>(),
        )
    };
    assert_eq!(changes(&whole, &pruned, &[])?, [""; 0]);
    assert_eq!(changes(&pruned, &whole, &[])?, [""; 0]);
    let policy =
        json!({"kind": "NetworkPolicy", "metadata": {"namespace": "shop", "name": "new"}, "spec": {}});
    whole.write("new.json", policy.to_string().as_bytes())?;
    assert_eq!(changes(&whole, &pruned, &[whole.path.join("new.json")])?, ["NetworkPolicy shop/new"]);
    Ok(())
}
