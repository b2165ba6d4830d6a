//! The cluster will not have podpath's pods, and the message says why.

use std::fs;

use crate::shell::{DEPLOY, IMAGE, applied, change, check, import_image, rule, sh, until};

#[test]
fn the_shipped_rights_are_enough_and_a_missing_one_is_named() {
    let oncall = "--kubeconfig /run/cluster/oncall.yaml";
    check(&format!("dns {oncall}")).exits(2).says(&["cannot list resource", "deploy/rbac.yaml"]);

    let _rights = applied(&fs::read_to_string(format!("{DEPLOY}/rbac.yaml")).unwrap());
    let own = format!("pod/shop/gate --from node/agent-2 {oncall}");
    check(&format!("{own} -n shop")).exits(2).says(&[
        "shop",
        "create pods",
        "delete pods",
        "create pods/exec",
    ]);
    check(&own).exits(0);
    check(&format!("cluster --dry-run {oncall}")).exits(0);

    check(&format!("{own} --image {IMAGE}")).exits(2).says(&["create configmaps"]);
    let _more = applied(&fs::read_to_string(format!("{DEPLOY}/rbac-image.yaml")).unwrap());
    import_image(&["agent-2"]);
    check(&format!("{own} --image {IMAGE}")).exits(0);
}

#[test]
fn pod_security_is_explained() {
    check("dns -n default").exits(2).says(&["Pod Security forbids privileged pods in the namespace default"]);
}

#[test]
fn an_image_without_a_shell_is_named() {
    let ran = check("pod/shop/gate --from node/agent-2 --shell-image lab.test/server:1").exits(2);
    ran.says(&["agent-2", "lab.test/server:1 (it has no sh)"]);
}

#[test]
fn an_unreachable_webhook_is_named_and_ssh_finds_the_rule() {
    let _firewall = rule("on agent-2", "PREROUTING -t raw -p tcp --dport 8443 -j DROP");
    let _webhook = applied(
        "apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: gate}
webhooks:
- name: gate.shop.test
  clientConfig: {service: {namespace: shop, name: gate}}
  rules: [{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
  admissionReviewVersions: [v1]
  sideEffects: None
  timeoutSeconds: 1",
    );
    until("! kubectl -n kube-system run trial --image none --dry-run=server");
    check("dns")
        .exits(2)
        .says(&["cannot reach the admission webhook gate.shop.test", "--ssh server-1 --ssh agent-2"]);
    let faults = check("webhook/gate.shop.test --ssh server-1 --ssh agent-2 -o json").exits(1).faults();
    assert_eq!(
        faults,
        ["svc", "pod"].map(|kind| format!("server-1 {kind}/shop/gate dropped firewall agent-2"))
    );
}

#[test]
fn a_context_through_rancher_is_told_the_direct_one() {
    let kubectl = "kubectl --kubeconfig /run/cluster/rancher.yaml config";
    let make = format!(
        "cp $KUBECONFIG /run/cluster/rancher.yaml
         server=$({kubectl} view -o jsonpath={{..server}})
         {kubectl} set-cluster rancher --server ${{server%:*}}:444/k8s/clusters/c-1 --insecure-skip-tls-verify
         {kubectl} set-context rancher --cluster rancher --user admin"
    );
    let _file = change(&make, "rm /run/cluster/rancher.yaml");
    let ran = sh("KUBECONFIG=/run/cluster/rancher.yaml podpath check dns --context rancher").exits(2);
    ran.says(&["goes through Rancher", "--context lab"]);
}
