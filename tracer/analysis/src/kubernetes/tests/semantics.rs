//! Each field means what it means to Kubernetes, whether the object comes from the API or from a file.

use std::net::IpAddr;

use podpath_recording::Proto;
use serde_json::{Value, json};

use crate::kubernetes::{ExtensionServer, Name, NodeArgs, Objects};

/// As `check` reads them, and as `report` does.
fn both_ways(manifests: &[Value]) -> [Objects; 2] {
    let saved = json!({"apiVersion": "v1", "kind": "List", "items": manifests});
    [Objects::from_api(manifests).unwrap(), Objects::from_text(&saved.to_string()).unwrap()]
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn web() -> Name {
    Name::new("default", "web")
}

#[track_caller]
fn assert_tunnels(annotations: Value, expected: &[&str]) {
    let metadata = json!({"name": "n", "annotations": annotations});
    for objects in
        both_ways(&[json!({"kind": "Node", "metadata": metadata, "spec": {"podCIDR": "10.42.1.0/24"}})])
    {
        let addresses = objects.node("n").unwrap().tunnel_addresses.iter();
        assert_eq!(addresses.map(IpAddr::to_string).collect::<Vec<_>>(), expected);
    }
}

/// Of a Service with one unnamed TCP port: each endpoint, with whether it is draining.
#[track_caller]
fn assert_endpoints(ports: Value, endpoints: Value, expected: &[(&str, bool)]) {
    let service = json!({"kind": "Service", "metadata": {"name": "web"}, "spec": {"ports": [{"port": 80}]}});
    let metadata = json!({"name": "web-x", "labels": {"kubernetes.io/service-name": "web"}});
    let slice =
        json!({"kind": "EndpointSlice", "metadata": metadata, "ports": ports, "endpoints": endpoints});
    let expected: Vec<_> =
        expected.iter().map(|&(address, draining)| (address.parse().unwrap(), draining)).collect();
    for objects in both_ways(&[service, slice]) {
        let service = objects.service(&web()).unwrap();
        let found = objects.endpoints(&service.name, &service.ports[0]);
        assert_eq!(found.map(|it| (it.socket_address(), it.is_draining())).collect::<Vec<_>>(), expected);
    }
}

#[test]
fn flannels_tunnel_has_the_ranges_own_address() {
    assert_tunnels(json!({"flannel.alpha.coreos.com/backend-type": "vxlan"}), &["10.42.1.0"]);
    assert_tunnels(json!({"flannel.alpha.coreos.com/backend-type": "host-gw"}), &[]);
}

#[test]
fn on_canal_calicos_ipip_address_is_on_no_device() {
    let mut annotations = json!({"projectcalico.org/IPv4IPIPTunnelAddr": "10.42.1.1"});
    assert_tunnels(annotations.clone(), &["10.42.1.1"]);
    annotations["flannel.alpha.coreos.com/backend-type"] = "vxlan".into();
    assert_tunnels(annotations, &["10.42.1.0"]);
}

#[test]
fn wireguard_is_a_tunnel_and_another_programs_annotation_is_not() {
    let annotations = json!({"projectcalico.org/IPv4WireguardInterfaceAddr": "10.42.7.3", "vpn.test/TunnelAddr": "10.9.0.1"});
    assert_tunnels(annotations, &["10.42.7.3"]);
}

#[test]
fn a_nodes_internal_address_comes_first_and_the_plugins_address_counts() {
    let listed = json!([
        {"type": "Hostname", "address": "n"},
        {"type": "ExternalIP", "address": "192.0.2.1"},
        {"type": "InternalIP", "address": "172.16.0.1"},
    ]);
    let metadata = json!({"name": "n", "annotations": {"projectcalico.org/IPv4Address": "172.17.0.1/24"}});
    for objects in
        both_ways(&[json!({"kind": "Node", "metadata": metadata, "status": {"addresses": listed}})])
    {
        assert_eq!(objects.node("n").unwrap().addresses, ["172.16.0.1", "192.0.2.1", "172.17.0.1"].map(ip));
    }
}

#[test]
fn the_singular_address_fields_count_and_the_namespace_has_a_default() {
    let pod = json!({"kind": "Pod", "metadata": {"name": "web"}, "status": {"podIP": "10.42.0.7"}});
    let spec = json!({"clusterIP": "10.43.0.7", "ports": [{"port": 53, "protocol": "udp", "nodePort": 0}]});
    for objects in both_ways(&[pod, json!({"kind": "Service", "metadata": {"name": "web"}, "spec": spec})]) {
        assert_eq!(objects.pod_at(ip("10.42.0.7")).unwrap().name, web());
        let service = objects.service_at(ip("10.43.0.7"), 53, Proto::UDP).unwrap();
        assert_eq!((&service.name, service.ports[0].node_port), (&web(), None));
    }
}

#[test]
fn a_pending_pod_has_its_address_before_one_that_is_being_deleted() {
    let pod = |metadata, phase| json!({"kind": "Pod", "metadata": metadata, "status": {"phase": phase, "podIP": "10.42.0.7"}});
    let old = |name| pod(json!({"name": name, "deletionTimestamp": "2025-01-01T00:00:00Z"}), "Running");
    for objects in both_ways(&[old("a"), pod(json!({"name": "web"}), "Pending"), old("z")]) {
        assert_eq!(objects.pod_at(ip("10.42.0.7")).unwrap().name, web());
    }
}

#[test]
fn a_terminating_endpoint_that_stays_ready_is_still_used() {
    let endpoint =
        |address, ready| json!({"addresses": [address], "conditions": {"ready": ready, "terminating": true}});
    let endpoints = json!([endpoint("10.42.0.1", true), endpoint("10.42.0.2", false)]);
    assert_endpoints(
        json!([{"port": 8080}]),
        endpoints,
        &[("10.42.0.1:8080", false), ("10.42.0.2:8080", true)],
    );
}

#[test]
fn a_slices_port_needs_a_number_and_the_services_protocol() {
    let endpoints = json!([{"addresses": ["10.42.0.1"]}]);
    assert_endpoints(json!([{"name": "", "port": null}]), endpoints.clone(), &[]);
    assert_endpoints(json!([{"port": 8080, "protocol": "UDP"}]), endpoints, &[]);
}

#[test]
fn an_unknown_protocol_is_not_taken_for_tcp() {
    let service = json!({"kind": "Service", "metadata": {"name": "web"}, "spec": {"ports": [{"port": 1, "protocol": "QUIC"}]}});
    let error = Objects::from_api(&[service]).unwrap_err().to_string();
    assert!(error.contains("Service web") && error.contains("QUIC"), "{error}");
}

#[test]
fn another_groups_kind_of_the_same_name_is_ignored() {
    let node = json!({"apiVersion": "longhorn.io/v1beta2", "kind": "Node", "metadata": {"name": "n"}});
    assert!(both_ways(&[node]).iter().all(|objects| objects.nodes().len() == 0));
}

#[test]
fn two_webhook_configurations_may_share_a_name_and_no_url_keeps_its_path() {
    let configuration = |kind, config| json!({"kind": kind, "metadata": {"name": "gate"}, "webhooks": [{"name": "w", "clientConfig": config}]});
    for objects in both_ways(&[
        configuration(
            "ValidatingWebhookConfiguration",
            json!({"service": {"namespace": "default", "name": "web"}}),
        ),
        configuration("MutatingWebhookConfiguration", json!({"url": "https://10.0.0.1:8443/SECRET"})),
    ]) {
        let servers: Vec<_> =
            objects.webhook_configurations().map(|it| it.webhooks[0].server.clone()).collect();
        assert_eq!(
            servers,
            [ExtensionServer::Service(web(), 443), ExtensionServer::Url("https://10.0.0.1:8443".into())]
        );
    }
}

#[test]
fn node_args_are_read_from_a_whole_command_line_and_from_a_saved_one() {
    let whole =
        r#"["server","--egress-selector-mode","agent","--token","SECRET","--egress-selector-mode=pod"]"#;
    let args = NodeArgs::parse(whole).unwrap();
    assert_eq!(args.to_annotation(), r#"["--egress-selector-mode","pod"]"#);
    assert_eq!(NodeArgs::parse(&args.to_annotation()), Some(args));
}
