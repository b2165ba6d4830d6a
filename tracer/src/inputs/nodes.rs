//! The nodes' states in support bundles and recordings, for `doctor` and `explain`.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use podpath_analysis::doctor::{Bundled, Facts};
use podpath_analysis::kubernetes::Objects;
use podpath_analysis::{Command, prose};
use podpath_bundle::{Bundles, Contents, Node, Visitor, is_archive, visited_path, walk};
use podpath_netfilter::read_saved;
use podpath_recording::{Names, NodeName};

use super::archives::RunFiles;
use super::{Inputs, read_recordings};
use crate::render;

/// The objects in the bundles come first, so those of `--objects` replace them.
pub fn read_nodes(paths: &[PathBuf], objects: &[PathBuf]) -> Result<(Vec<Facts>, Objects)> {
    let (mut bundles, mut runs, mut unpacked) = (Bundles::default(), Vec::new(), Vec::new());
    for path in paths {
        if is_archive(path) {
            let mut both = Both(&mut bundles, RunFiles::default());
            walk(path, &mut both)?.iter().for_each(render::warn);
            runs.extend(both.1.path());
            unpacked.push(both.1);
        } else if path.is_dir() || bundles.wants(&visited_path(path)?) {
            walk(path, &mut bundles)?.iter().for_each(render::warn);
            runs.extend(path.is_dir().then(|| path.clone()));
        } else if path.extension().is_some_and(|extension| extension == "txt") {
            bundles.add_transcript(&path.to_string_lossy(), &read_saved(path)?)?;
        } else {
            runs.push(path.clone());
        }
    }
    let (mut contents, inputs) = (bundles.finish()?, Inputs::find(&runs, objects)?);
    let explain = Command::new(["podpath", "explain", "--bundle"])
        .args(paths.iter().map(|path| path.to_string_lossy()))
        .args(objects.iter().flat_map(|path| ["--objects".into(), path.to_string_lossy()]));
    let objects = all_objects(&mut contents, &inputs.objects)?;
    let (recordings, warnings): (Vec<_>, Vec<_>) = read_recordings(&inputs.recordings)?.into_iter().unzip();
    contents.warnings.iter().chain(warnings.iter().flatten()).for_each(render::warn);

    let (captures, recordings): (Vec<_>, Vec<_>) =
        recordings.into_iter().partition(|it| it.node.is_capture());
    for capture in &captures {
        render::warn(format_args!(
            "{} holds only packets, so there is nothing to check in it; give it to `podpath report`",
            capture.label
        ));
    }
    let mut nodes = Facts::of_recordings(recordings.into_iter().map(|recording| recording.node).collect());
    let recorded = nodes.len();
    for facts in contents.nodes.into_iter().map(|node| facts(node, &objects, &explain)) {
        // A recording has all that a bundle has.
        if !nodes[..recorded].iter().any(|known| known.node == facts.node) {
            nodes.push(facts);
        }
    }
    ensure!(
        !nodes.is_empty(),
        "{} no node's routes or rules. podpath reads its own recordings (*.podpath, from `podpath trace -w FILE`), and \
         the bundles of Rancher's logs collector, supportconfig, `calicoctl node diags`, `calicoctl cluster diags` and \
         sosreport",
        if let [only] = paths { format!("{} has", only.display()) } else { "these files have".into() }
    );
    nodes.sort_by(|a, b| a.node.cmp(&b.node));
    Facts::tell_namesakes_apart(&mut nodes);
    Ok((nodes, objects))
}

/// An archive may hold bundles and recordings.
struct Both<'a>(&'a mut Bundles, RunFiles);

impl Visitor for Both<'_> {
    fn wants(&self, path: &str) -> bool {
        self.0.wants(path) || is_of_run(&self.1, path)
    }

    fn visit(&mut self, path: &str, size: u64, stored: u64, content: &mut dyn Read) -> Result<()> {
        let visitor: &mut dyn Visitor = if self.0.wants(path) { self.0 } else { &mut self.1 };
        visitor.visit(path, size, stored, content)
    }
}

/// A capture in a bundle shows no node's state.
fn is_of_run(run: &RunFiles, path: &str) -> bool {
    run.wants(path) && (path.ends_with(".podpath") || super::holds_objects(Path::new(path)))
}

fn all_objects(contents: &mut Contents, given: &[PathBuf]) -> Result<Objects> {
    let mut bundled = Vec::new();
    for (name, text) in std::mem::take(&mut contents.objects) {
        match Objects::read(&text) {
            Ok(found) => bundled.extend(found),
            // kubectl's error is in the file where a kind does not exist.
            Err(_) if !text.contains("apiVersion") => {}
            Err(error) => contents.warnings.push(format!("{name} is left out: {error:#}")),
        }
    }
    let mut objects = Objects::default();
    objects.extend(bundled);
    objects.set_listed_names(std::mem::take(&mut contents.names));
    objects.and_parse(given.iter().map(|path| Ok((path.display().to_string(), read_saved(path)?))))
}

fn facts(node: Node, objects: &Objects, explain: &Command) -> Facts {
    let Node { name, has_hostname, kernel, snapshot, names, has_inferred_devices, premises } = node;
    let mut with_address =
        objects.nodes().filter(|it| it.addresses.first().is_some_and(|&own| snapshot.is_local(own)));
    let object = objects.node(&name).or(with_address.next().filter(|_| with_address.next().is_none()));
    let node_name = |names: &Names| {
        let clients = names.certificates.iter().filter_map(|file| file.certificate.common_name.as_deref());
        let certified = clients.filter_map(|name| name.strip_prefix("system:node:")).next();
        let (name, source) = (object.map(|it| (it.name.as_str(), "the Node that has its address")))
            .or(certified.map(|name| (name, "the kubelet's client certificate")))?;
        Some(NodeName { name: name.to_owned(), source: source.to_owned() })
    };
    let node = object.filter(|_| !has_hostname).map_or(name.clone(), |it| it.name.clone());
    let explain = explain.clone().args(["--node", &node]);
    Facts {
        node,
        kernel: kernel.unwrap_or_default(),
        names: names.map(|names| Names { node: node_name(&names), ..names }),
        snapshot: snapshot.into(),
        pods: Vec::new(),
        probes: Err("A support bundle does not show whether its node can be traced.".into()),
        bundle: Some(Bundled { has_inferred_devices, premises, explain }),
    }
}

/// By its hostname, or by the name of its Node.
pub fn node_named(mut nodes: Vec<Facts>, name: Option<&str>, objects: &Objects) -> Result<Facts> {
    let names = prose::list(&Vec::from_iter(nodes.iter().map(|facts| &facts.node)), 8);
    let listed = name.and_then(|name| objects.node(name)?.addresses.first());
    let place = match name {
        None => (nodes.len() == 1).then_some(0),
        Some(name) => (nodes.iter().position(|facts| facts.node.eq_ignore_ascii_case(name))).or_else(|| {
            nodes.iter().position(|facts| listed.is_some_and(|&own| facts.snapshot.is_local(own)))
        }),
    };
    match (place, name) {
        (Some(place), _) => Ok(nodes.swap_remove(place)),
        (None, Some(name)) => bail!("the bundle has no files of the node {name}, only of {names}"),
        (None, None) => bail!("the bundle has the nodes {names}; choose one with --node"),
    }
}
