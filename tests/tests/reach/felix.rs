//! Policy sets whose answers were measured with real packets through real Felix. `PODPATH_POLICY_SETS` names a
//! folder of further sets, each with its `objects.json` and `answers.tsv`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::{objects, text};

const ARCHIVE: &[u8] = include_bytes!("../../fixtures/policy.tar.zst");

/// From, to, protocol and port.
type Probe = [String; 4];

struct Set {
    name: String,
    objects: String,
    /// The result; and for some denials the side, and what decided.
    measured: BTreeMap<Probe, [String; 3]>,
}

fn sets() -> Vec<Set> {
    let unpacked = tempfile::tempdir().unwrap();
    let folder = std::env::var_os("PODPATH_POLICY_SETS").map(PathBuf::from).unwrap_or_else(|| {
        tar::Archive::new(zstd::Decoder::new(ARCHIVE).unwrap()).unpack(&unpacked).unwrap();
        unpacked.path().to_owned()
    });
    let read = |folder: PathBuf| {
        let row = |line: &str| {
            let mut fields = line.split('\t').map(str::to_owned);
            let [from, to, proto, port] = std::array::from_fn(|_| fields.next().unwrap());
            ([from, to, proto.to_lowercase(), port], std::array::from_fn(|_| fields.next().unwrap()))
        };
        Set {
            name: folder.file_name().unwrap().display().to_string(),
            objects: fs::read_to_string(folder.join("objects.json")).unwrap(),
            measured: fs::read_to_string(folder.join("answers.tsv"))
                .unwrap()
                .lines()
                .skip(1)
                .map(row)
                .collect(),
        }
    };
    let sets: Vec<_> = folder.read_dir().unwrap().map(|entry| read(entry.unwrap().path())).collect();
    assert!(!sets.is_empty());
    sets
}

fn probe(answer: &Value) -> Probe {
    let [from, to, proto] = ["from", "to", "proto"].map(|field| text(&answer[field]).to_owned());
    [from, to, proto, answer["port"].to_string()]
}

/// As `answers.tsv` has it.
fn decider(decided_by: &Value) -> String {
    match text(&decided_by["kind"]) {
        "" => format!("end-of-tier/{}", text(&decided_by["tier"])),
        "Profile" => "profile".to_owned(),
        _ => ["kind", "namespace", "name"]
            .map(|field| decided_by[field].as_str())
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join("/"),
    }
}

impl Set {
    fn ask_all(&self, saved: &str) -> BTreeMap<Probe, Value> {
        let ask = |proto: &'static str| {
            let probes = self.measured.keys().filter(|probe| probe[2] == proto);
            let flags = probes
                .flat_map(|[from, to, _, port]| [format!("--from={from}"), format!("--to={to}:{port}")]);
            let flags = Vec::from_iter(flags.collect::<BTreeSet<_>>()).join(" ");
            objects(saved).answers(&format!("--proto {proto} {flags}"))
        };
        ["tcp", "udp"].into_iter().flat_map(ask).map(|answer| (probe(&answer), answer)).collect()
    }

    /// The objects that are of such a kind, and the others.
    fn split(&self, is_kind: impl Fn(&str) -> bool) -> (String, String) {
        let all: Value = serde_json::from_str(&self.objects).unwrap();
        let (these, others): (Vec<_>, Vec<_>) =
            all["items"].as_array().unwrap().iter().partition(|it| is_kind(text(&it["kind"])));
        let list = |items| json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string();
        (list(these), list(others))
    }
}

#[test]
fn every_answer_is_felixs() {
    for set in sets() {
        let answers = set.ask_all(&set.objects);
        for (probe, [result, side, decided_by]) in &set.measured {
            let answer = &answers[probe];
            assert_eq!(answer["result"], *result, "{}: {answer}", set.name);
            if !side.is_empty() {
                assert_eq!(
                    (text(&answer["side"]), &decider(&answer["decided_by"])),
                    (&**side, decided_by),
                    "{}: {answer}",
                    set.name
                );
            }
        }
    }
}

#[test]
fn without_the_version_an_answer_is_felixs_or_unknown() {
    let depends_on_it =
        |set: &Set| set.name.contains("-tie") && set.name.contains("minimal") && !set.name.contains("tier");
    for set in sets().into_iter().filter(depends_on_it) {
        let answers = set.ask_all(&set.split(|kind| kind == "ClusterInformation").1);
        let (unknown, known): (Vec<_>, Vec<_>) =
            set.measured.iter().partition(|(probe, _)| answers[*probe]["result"] == "unknown");
        assert!(
            !unknown.is_empty() && unknown.iter().all(|(probe, _)| probe[1].ends_with("/db")),
            "{}",
            set.name
        );
        assert!(
            known.iter().all(|(probe, [result, ..])| answers[*probe]["result"] == *result),
            "{}",
            set.name
        );
    }
}

/// Between pods, everything is allowed before the policies are applied.
#[test]
fn applying_a_sets_policies_denies_what_felix_denied() {
    for set in sets() {
        let (policies, rest) = set.split(|kind| kind.ends_with("Policy"));
        let (exit, json) = objects(rest).and("--apply", policies).json("");
        let changes: BTreeMap<_, _> =
            json["answers"].as_array().unwrap().iter().map(|it| (probe(it), it)).collect();
        assert_eq!(exit, i32::from(changes.values().any(|it| it["result"] == "denied")), "{}", set.name);

        let asked: BTreeSet<_> = changes.keys().map(|probe| &probe[1..]).collect();
        let pods: Value = serde_json::from_str(&set.split(|kind| kind == "Pod").0).unwrap();
        let is_declared = |[_, to, proto, port]: &Probe| {
            pods["items"].as_array().unwrap().iter().any(|pod| {
                let ports = pod["spec"]["containers"][0]["ports"].as_array();
                let is_it = |it: &Value| {
                    text(&it["protocol"]).eq_ignore_ascii_case(proto)
                        && it["containerPort"].as_u64() == port.parse().ok()
                };
                *to == format!(
                    "pod/{}/{}",
                    text(&pod["metadata"]["namespace"]),
                    text(&pod["metadata"]["name"])
                ) && ports.into_iter().flatten().any(is_it)
            })
        };
        let between_pods =
            set.measured.iter().filter(|(probe, _)| probe[..2].iter().all(|it| it.starts_with("pod/")));
        for (probe, [result, ..]) in
            between_pods.filter(|(probe, _)| is_declared(probe) || asked.contains(&probe[1..]))
        {
            let change = changes.get(probe).map(|it| (text(&it["before"]), text(&it["result"])));
            assert_eq!(
                change,
                (result == "denied").then_some(("allowed", "denied")),
                "{}: {probe:?}",
                set.name
            );
        }
    }
}
