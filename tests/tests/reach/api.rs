//! Reading the cluster from a stand-in for the API server, on the loopback address.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

use serde_json::{Value, json};

use crate::{CLUSTER, Files, calico, text};

const ALWAYS_SERVED: [&str; 3] = ["/api/v1/", "/apis/discovery.k8s.io/", "/apis/networking.k8s.io/"];

/// Lists the objects, refuses paths that have `forbidden` in them, and has no other CRD. Gives each request's line.
fn serve(manifests: &str, forbidden: &'static str) -> (Files, Receiver<String>) {
    let documents = manifests.split("---\n").filter(|document| !document.is_empty());
    let objects: Vec<Value> = documents.map(|document| serde_saphyr::from_str(document).unwrap()).collect();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
    });
    let (sender, requests) = channel();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let request = head.collect::<Vec<_>>().remove(0);
            let (code, body) = respond(request.split([' ', '?']).nth(1).unwrap(), &objects, forbidden);
            sender.send(request).ok();
            let length = body.to_string().len();
            write!(
                stream,
                "HTTP/1.1 {code} -\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}"
            )
            // podpath may have stopped listening, at an earlier refusal.
            .ok();
        }
    });
    (Files::default().and("--kubeconfig", kubeconfig.to_string()), requests)
}

fn respond(path: &str, objects: &[Value], forbidden: &str) -> (u16, Value) {
    let is_listed = |object: &&Value| {
        let plural = format!("{}s", text(&object["kind"]).to_lowercase()).replace("cys", "cies");
        path.ends_with(&format!("/{}/{plural}", text(&object["apiVersion"])))
    };
    let items: Vec<_> = objects.iter().filter(is_listed).collect();
    let status =
        |code: u16| (code, json!({"kind": "Status", "status": "Failure", "code": code, "message": "no"}));
    match items.is_empty() && !ALWAYS_SERVED.iter().any(|prefix| path.starts_with(prefix)) {
        _ if path.contains(forbidden) => status(403),
        true => status(404),
        false => (200, json!({"items": items})),
    }
}

const QUESTION: &str = "--from deploy/shop/web --to svc/shop/db";

#[test]
fn it_only_lists_and_reads_calicos_kinds_in_either_group() {
    let policy = calico("GlobalNetworkPolicy", "name: guard", "types: [Ingress], ingress: [{action: Deny}]");
    for group in ["projectcalico.org/v3", "crd.projectcalico.org/v1"] {
        let (files, requests) =
            serve(&format!("{CLUSTER}---\n{}", policy.replace("projectcalico.org/v3", group)), "nothing");
        let (exit, json) = files.json(QUESTION);
        assert!(
            exit == 1 && json["answers"][0]["decided_by"]["name"] == "guard" && json["notes"].is_null(),
            "{json}"
        );
        assert!(requests.try_iter().all(|request| request.starts_with("GET ")));
    }
}

#[test]
fn a_crd_that_is_absent_or_forbidden_is_a_note() {
    for (forbidden, words) in [("nothing", "has no CRDs"), ("projectcalico.org", "is forbidden")] {
        let (exit, json) = serve(CLUSTER, forbidden).0.json(QUESTION);
        assert!(exit == 0 && text(&json["notes"][0]).contains(words), "{json}");
    }
    let (exit, json) = serve(CLUSTER, "/v1/pods").0.json(QUESTION);
    assert!(exit == 2 && text(&json["error"]).contains("cannot list pods"), "{json}");
}
