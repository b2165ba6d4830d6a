//! The network is fine, and the caller rejects the server's certificate.

use crate::shell::{applied, change, quick_check, sh, until};

#[test]
fn an_expired_kubelet_certificate_is_named_by_check_and_by_doctor() {
    let install = |file: &str| {
        format!(
            "on agent-2 cp /run/cluster/{file} /etc/kubernetes/kubelet.crt; on agent-2 service stop kubelet
             on agent-2 service start kubelet"
        )
    };
    let issue =
        "cd /run/cluster; openssl x509 -x509toreq -copy_extensions copy -in server.crt -key server.key |
                 openssl x509 -req -copy_extensions copy -CA ca.crt -CAkey ca.key -days 0 -out expired.crt";
    let expired = change(&format!("{issue}; {}", install("expired.crt")), &install("server.crt"));
    let address = sh("kubectl get node agent-2 -o jsonpath={.status.addresses[0].address}").out;
    let openssl = format!(
        "openssl s_client -connect {address}:10250 -CAfile /run/cluster/ca.crt < /dev/null 2>&1 | grep"
    );
    until(&format!("{openssl} 'certificate has expired'"));

    let checked = quick_check("metrics -o json").exits(1);
    assert!(
        checked
            .faults()
            .contains(&"kube-system/rke2-metrics-server node/agent-2 refused certificate agent-2".to_owned()),
        "{}",
        checked.out
    );
    checked.says(&["certificate expired on", "The network is fine"]);
    sh("on agent-2 /run/cluster/bin/podpath doctor").exits(1).says(&["The kubelet's certificate expired on"]);
    drop(expired);
    until(&format!("{openssl} 'Verify return code: 0'"));
    quick_check("node/agent-2:10250 --from pod/kube-system/rke2-metrics-server").exits(0);
}

#[test]
fn a_webhook_with_the_wrong_authority_is_named() {
    let other = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=authority -keyout /dev/null";
    let wrong = sh(&format!("{other} | base64 -w0")).exits(0).out;
    let _webhook = applied(&format!(
        "apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{name: gate}}
webhooks:
- name: gate.shop.test
  clientConfig: {{service: {{namespace: shop, name: gate}}, caBundle: {wrong}}}
  rules: [{{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [secrets]}}]
  admissionReviewVersions: [v1]
  sideEffects: None"
    ));
    let create = "kubectl -n shop create secret generic trial --dry-run=server";
    until(&format!("{create} 2>&1 | grep 'signed by unknown authority'"));
    let checked = quick_check("webhook/gate.shop.test -o json").exits(1);
    assert_eq!(
        checked.faults(),
        ["svc", "pod"].map(|kind| format!("server-1 {kind}/shop/gate refused certificate agent-2"))
    );
    checked.says(&["not signed by an authority in the caBundle of webhook/gate.shop.test"]);

    let patch = r#"'[{"op": "replace", "path": "/webhooks/0/clientConfig/caBundle", "value": "'$(base64 -w0 /run/cluster/ca.crt)'"}]'"#;
    sh(&format!("kubectl patch validatingwebhookconfiguration gate --type=json -p {patch}")).exits(0);
    until(create);
    quick_check("webhook/gate.shop.test").exits(0);
}
