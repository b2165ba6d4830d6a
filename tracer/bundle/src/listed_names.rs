//! kubectl's `-o wide` tables. They have no labels, so they give only the names of addresses.

use std::net::IpAddr;

/// As in `pod kube-system/coredns-x2x`. A finished pod's address may be another's by now.
pub fn of_pods(table: &str) -> impl Iterator<Item = (IpAddr, String)> {
    rows(table).filter(|row| row.get(3) == Some(&"Running")).filter_map(|row| named("pod", &row))
}

pub fn of_services(table: &str) -> impl Iterator<Item = (IpAddr, String)> {
    rows(table).filter(|row| row.get(3) != Some(&"None")).filter_map(|row| named("Service", &row))
}

fn rows(table: &str) -> impl Iterator<Item = Vec<&str>> {
    let rows = table.lines().skip_while(|line| !line.starts_with("NAMESPACE ")).skip(1);
    rows.map(|line| line.split_whitespace().collect())
}

fn named(kind: &str, row: &[&str]) -> Option<(IpAddr, String)> {
    let [namespace, name, rest @ ..] = row else { return None };
    Some((rest.iter().find_map(|word| word.parse().ok())?, format!("{kind} {namespace}/{name}")))
}
