//! Nothing is left, however a check ends.

use std::io::{BufRead, BufReader};
use std::process::Child;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::shell::{NODES, check, finish, leftovers, sh, start, until};

/// Returns once the check has said `words`.
fn check_until(arguments: &str, words: &str) -> Child {
    let mut child = start(&format!("exec podpath check {arguments}"));
    let mut lines = BufReader::with_capacity(1, child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.contains(words)), "check {arguments} never said {words:?}");
    child
}

fn signal(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id().try_into().unwrap()), signal).unwrap();
}

fn until_no_agent_runs() {
    for node in NODES {
        until(&format!("! on {node} sh -c 'cat /proc/[0-9]*/comm 2> /dev/null' | grep -x -e podpath -e exe"));
    }
}

#[test]
fn ctrl_c_removes_the_pods_at_any_step() {
    for step in ["starting a pod", "podpath: tracing"] {
        let child = check_until("metrics", step);
        signal(&child, Signal::SIGINT);
        finish(child).exits(2).says(&["interrupted"]);
        assert_eq!(leftovers(), "", "at {step}");
    }
    until_no_agent_runs();
}

#[test]
fn a_dead_runs_pods_end_and_are_deleted_and_a_live_runs_stay() {
    let live = check_until("svc/shop/web --passive --duration 10m -o json", "podpath: tracing");
    let own = leftovers();
    assert_eq!(own.lines().count(), NODES.len());

    let dead = check_until("pod/shop/gate --from node/agent-2", "podpath: tracing");
    signal(&dead, Signal::SIGKILL);
    finish(dead);
    until("kubectl -n kube-system get pods -l podpath/run | grep Completed");
    let traffic = sh("podpath check pod/shop/web-1 --from node/agent-1").exits(0);
    traffic.says(&["deleted 1 object left by an earlier run"]);
    assert_eq!(leftovers(), own);

    signal(&live, Signal::SIGINT);
    let trials = finish(live).exits(0).json()["check"]["trials"].take();
    assert_eq!(
        (trials.as_array().unwrap().len(), &trials[0]["target"]),
        (1, &"pod/shop/web-1".into()),
        "{trials}"
    );
    assert_eq!(leftovers(), "");
    until_no_agent_runs();
}

#[test]
fn a_dry_run_prints_manifests_that_the_server_takes() {
    for (transport, objects) in [("", 3), ("--image any:1", 15)] {
        let manifests = check(&format!("dns --dry-run {transport}")).exits(0).out;
        let create = format!(
            "kubectl create --dry-run=client --validate=false -o name -f - <<'END'\n{manifests}\nEND"
        );
        assert_eq!(sh(&create).exits(0).out.lines().count(), objects, "{manifests}");
    }
}
