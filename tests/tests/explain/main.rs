//! `podpath explain`, from dumps alone. The dumps in `dumps/` are written after what the tools print.

mod answers;
mod by_objects;
mod coverage;
mod incomplete;
mod limits;
mod listings;
mod saved;

use std::process::Command;

use serde_json::Value;

const CALICO: &str = include_str!("dumps/calico.iptables");
const SETS: &str = include_str!("dumps/calico.ipset");
const LISTED_SETS: &str = include_str!("dumps/calico.ipset-list");
const ROUTES: &str = include_str!("dumps/calico.routes");
const OBJECTS: &str = include_str!("dumps/calico.yaml");
const HOST: &str = include_str!("dumps/host.nft");
const UFW: &str = include_str!("dumps/ufw.list");

/// From another node's tunnel address to a pod whose policy allows only pods.
const DENIED: &str = "--from 10.42.81.192 --to 10.42.0.7:80 --in vxlan.calico --out cali1a";
const ADMITTED: &str = "--from 10.42.81.200 --to 10.42.0.7:80 --in vxlan.calico --out cali1a";
const TO_NODE: &str = "--from 192.0.2.9 --in eth0 --to 172.31.1.58";

/// The files of one question, each after its flag.
#[derive(Clone, Default)]
struct Files(Vec<(&'static str, Vec<u8>)>);

#[derive(Debug, PartialEq)]
struct Answer {
    exit: i32,
    out: String,
    err: String,
}

fn rules(text: impl AsRef<[u8]>) -> Files {
    Files::default().and("--ruleset", text)
}

impl Files {
    fn and(mut self, flag: &'static str, text: impl AsRef<[u8]>) -> Self {
        self.0.push((flag, text.as_ref().to_vec()));
        self
    }

    fn ask(&self, question: &str) -> Answer {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new(podpath_tests::podpath());
        command.arg("explain").current_dir(&folder).args(question.split(' '));
        for (number, (flag, bytes)) in self.0.iter().enumerate() {
            let name = format!("file-{number}");
            std::fs::write(folder.path().join(&name), bytes).unwrap();
            command.args([*flag, &name]);
        }
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Answer {
            exit: output.status.code().expect("an exit code"),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    /// The exit code must be the result's.
    fn json(&self, question: &str) -> Value {
        let answer = self.ask(&format!("{question} -o json"));
        let json: Value = serde_json::from_str(&answer.out).unwrap_or_else(|_| panic!("{answer:?}"));
        let exit = match json["result"].as_str() {
            Some("accept") => 0,
            Some("unknown") => 3,
            _ => 1,
        };
        assert_eq!(answer.exit, exit, "{answer:?}");
        json
    }

    /// As in `drop cali-INPUT 2`, `accept INPUT policy` or `unknown`.
    fn verdict(&self, question: &str) -> String {
        let json = self.json(question);
        let result = json["result"].as_str().unwrap();
        match (json["rule"]["chain"].as_str(), json["rule"]["index"].as_u64()) {
            (Some(chain), Some(index)) => format!("{result} {chain} {index}"),
            (Some(chain), None) => format!("{result} {chain} policy"),
            (None, _) => result.to_owned(),
        }
    }

    /// The answer is `unknown` and names no rule, or there is none; either way, these words say why.
    #[track_caller]
    fn declines(&self, question: &str, exit: i32, words: &str) {
        let answer = self.ask(&format!("{question} -o json"));
        assert_eq!(answer.exit, exit, "{answer:?}");
        assert!(answer.out.contains(words) || answer.err.contains(words), "{answer:?}");
        assert!(!answer.out.contains("\n  \"rule\""), "{answer:?}");
    }
}
