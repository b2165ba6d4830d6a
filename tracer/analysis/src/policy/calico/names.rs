//! What Calico's chains are, and which policy one stands for, from Calico 3.26 on.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};

use crate::kubernetes::Objects;
use crate::kubernetes::policy::{Kind, Policy, PolicyId};
use crate::policy::Side;
use crate::policy::enforcer::NodePolicy;
use podpath_netfilter::Chain;

/// From 3.32 on: each kind's name in a comment, and in a chain's name.
const KINDS: [(Kind, &str, &str); 4] = [
    (Kind::Kubernetes, "KubernetesNetworkPolicy", "knp"),
    (Kind::Cluster, "KubernetesClusterNetworkPolicy", "kcnp"),
    (Kind::Calico, "NetworkPolicy", "np"),
    (Kind::Global, "GlobalNetworkPolicy", "gnp"),
];

/// Before 3.32: what Calico put in front of the name of a policy that it converted from another kind.
const CONVERTED: [(Kind, &str); 3] = [
    (Kind::Kubernetes, "knp.default."),
    (Kind::Admin, "kanp.adminnetworkpolicy."),
    (Kind::BaselineAdmin, "kbanp.baselineadminnetworkpolicy."),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role<'a> {
    /// All that goes to, or comes from, the pod behind this veth.
    Workload(Side, &'a str),
    /// The same for one of the node's own devices. A long name is `_` and the start of its hash.
    HostEndpoint {
        side: Side,
        interface: &'a str,
        is_forward: bool,
    },
    /// With the policy's id, or `_` and the start of its hash.
    Policy(Side, &'a str),
    /// Several policies with one selector.
    Group,
    Profile(Side, &'a str),
    Other,
}

impl<'a> Role<'a> {
    /// None for a chain that is not Calico's. In nftables mode, the table's old name comes first.
    pub fn of(chain: &'a str) -> Option<Self> {
        let bare = ["filter-", "mangle-", "raw-", "nat-"].iter().find_map(|table| chain.strip_prefix(table));
        let name = bare.unwrap_or(chain).strip_prefix("cali-")?;
        let host = |side, interface, is_forward| Self::HostEndpoint { side, interface, is_forward };
        Some(match name.split_once('-').unwrap_or((name, "")) {
            ("tw", veth) => Self::Workload(Side::Ingress, veth),
            ("fw", veth) => Self::Workload(Side::Egress, veth),
            ("fh", interface) => host(Side::Ingress, interface, false),
            ("th", interface) => host(Side::Egress, interface, false),
            ("fhfw", interface) => host(Side::Ingress, interface, true),
            ("thfw", interface) => host(Side::Egress, interface, true),
            ("pi", id) => Self::Policy(Side::Ingress, id),
            ("po", id) => Self::Policy(Side::Egress, id),
            ("gi" | "go", _) => Self::Group,
            ("pri", name) => Self::Profile(Side::Ingress, name),
            ("pro", name) => Self::Profile(Side::Egress, name),
            _ => Self::Other,
        })
    }
}

/// The `interfaceName` of the HostEndpoint whose chain has this name.
pub fn interface_name(in_chain: &str) -> Option<String> {
    const ALL: &str = "any-interface-at-all";
    if stands_for(in_chain, ALL) {
        return Some("*".to_owned());
    }
    (!in_chain.starts_with('_')).then(|| in_chain.to_owned())
}

/// The policy or profile of a chain: by the comment on its first rule, or else by its name.
pub fn policy_of(chain: &Chain, objects: &Objects) -> Option<NodePolicy> {
    let comments = chain.rules.first().into_iter().flat_map(|rule| &rule.comments);
    let commented = comments.filter_map(|comment| from_comment(comment)).next_back();
    let named = match Role::of(&chain.name)? {
        Role::Policy(_, id) => commented.or_else(|| from_objects(id, objects)).or_else(|| from_chain(id)),
        Role::Profile(_, name) => commented.or_else(|| (!name.starts_with('_')).then(|| profile(name))),
        _ => return None,
    };
    let has_tier_prefix = named.as_ref().is_some_and(|named| named.has_tier_prefix);
    Some(NodePolicy { id: named.map(|named| named.id), chain: chain.name.clone(), has_tier_prefix })
}

#[derive(Debug, PartialEq)]
struct Named {
    id: PolicyId,
    has_tier_prefix: bool,
}

/// `path` is `NAME` or `NAMESPACE/NAME`.
fn named(kind: Kind, path: &str) -> Named {
    let (namespace, name) =
        path.split_once('/').map_or((None, path), |(namespace, name)| (Some(namespace), name));
    let id = PolicyId { kind, namespace: namespace.map(str::to_owned), name: name.to_owned() };
    Named { id, has_tier_prefix: false }
}

fn profile(name: &str) -> Named {
    named(Kind::Profile, name)
}

/// A comment that the kernel cut short has lost its last word, and perhaps part of the name. In nftables mode, a
/// rule's annotations come first in the same comment.
fn from_comment(comment: &str) -> Option<Named> {
    let words: Vec<_> = comment.split([' ', ';']).collect();
    match *words.last_chunk()? {
        ["Policy", path, "ingress" | "egress"] => Some(from_old_name(path)),
        ["Profile", name, "ingress" | "egress"] => Some(profile(name)),
        [kind, path, "ingress" | "egress"] => {
            KINDS.into_iter().find(|known| known.1 == kind).map(|(kind, ..)| named(kind, path))
        }
        _ => None,
    }
}

fn from_old_name(path: &str) -> Named {
    let id = named(Kind::Global, path).id;
    for (kind, prefix) in CONVERTED {
        if let Some(name) = id.name.strip_prefix(prefix) {
            return Named { id: PolicyId { kind, name: name.to_owned(), ..id }, has_tier_prefix: false };
        }
    }
    let kind = if id.namespace.is_some() { Kind::Calico } else { Kind::Global };
    Named { id: PolicyId { kind, ..id }, has_tier_prefix: true }
}

/// The id starts with the kind from 3.32 on, and with the tier from 3.29 on.
fn from_chain(id: &str) -> Option<Named> {
    let (first, rest) = id.split_once('/').unwrap_or(("", id));
    let is_tier =
        rest.contains('/') || rest.split('.').take(2).any(|part| part == first && !rest.starts_with("knp."));
    match KINDS.into_iter().find(|known| known.2 == first) {
        _ if id.starts_with('_') => None,
        Some((kind, ..)) => Some(named(kind, rest)),
        None => Some(from_old_name(if is_tier { rest } else { id })),
    }
}

/// A hash can't be undone, but it can be recognised.
fn from_objects(in_chain: &str, objects: &Objects) -> Option<Named> {
    objects.policy_objects().policies().find_map(|policy| {
        if id_with_kind(policy).is_some_and(|id| stands_for(in_chain, &id)) {
            return Some(Named { id: policy.id.clone(), has_tier_prefix: false });
        }
        let ids = old_ids(policy);
        ids.iter().any(|id| stands_for(in_chain, id)).then(|| from_old_name(&ids[0]))
    })
}

/// What the policy's chains are named after, in each version of Calico.
pub fn chain_ids(policy: &Policy) -> impl Iterator<Item = String> + use<> {
    id_with_kind(policy).into_iter().chain(old_ids(policy))
}

fn id_with_kind(policy: &Policy) -> Option<String> {
    let (.., kind) = KINDS.iter().find(|known| known.0 == policy.id.kind)?;
    Some(format!("{kind}/{}", path(policy, "")))
}

/// Without the tier in front, and with it.
fn old_ids(policy: &Policy) -> [String; 2] {
    let old = old_name(policy);
    let with_tier = format!("{}/{old}", policy.tier);
    [old, with_tier]
}

/// The hash whose start Felix uses for a name that is too long.
pub fn chain_hash(id: &str) -> String {
    URL_SAFE_NO_PAD.encode(Sha256::digest(id))
}

fn old_name(policy: &Policy) -> String {
    let tier = format!("{}.", policy.tier);
    match CONVERTED.iter().find(|(kind, _)| *kind == policy.id.kind) {
        Some((_, prefix)) => path(policy, prefix),
        None => path(policy, if policy.id.name.starts_with(&tier) { "" } else { &tier }),
    }
}

fn path(policy: &Policy, prefix: &str) -> String {
    let namespace = policy.id.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
    format!("{namespace}{prefix}{}", policy.id.name)
}

/// Felix shortens what does not fit a chain's name to `_` and the start of its hash.
fn stands_for(in_chain: &str, full: &str) -> bool {
    match in_chain.strip_prefix('_') {
        Some(hash) => hash.len() >= 16 && chain_hash(full).starts_with(hash),
        None => in_chain == full,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn label(chain: &str, objects: &Objects) -> String {
        let mut bare = Chain::default();
        bare.name = chain.to_owned();
        policy_of(&bare, objects).unwrap().label()
    }

    /// These chain names are from real nodes, with Calico 3.28, 3.30 and 3.32.
    #[test]
    fn a_hashed_chain_is_recognised_by_the_objects() {
        let objects = Objects::from_text(
            "kind: NetworkPolicy\nmetadata: {namespace: calico-apiserver, name: allow-apiserver}\n---\n\
             kind: NetworkPolicy\nmetadata: {namespace: fds-app, name: default-deny-all}\n---\n\
             apiVersion: projectcalico.org/v3\nkind: GlobalNetworkPolicy\nmetadata: {name: block-db}\nspec: {}\n",
        )
        .unwrap();
        for (chain, policy) in [
            ("cali-pi-_3CJ_GmvE9pcCktVJ2ep", "NetworkPolicy calico-apiserver/allow-apiserver"),
            ("cali-po-_FDiLImilezd09cpg5ci", "NetworkPolicy calico-apiserver/allow-apiserver"),
            ("cali-pi-_teObA_5G4HnncrxaM_l", "NetworkPolicy fds-app/default-deny-all"),
            ("cali-pi-_sY8uTTTz1q2muryv7Cj", "GlobalNetworkPolicy block-db"),
        ] {
            assert_eq!(label(chain, &objects), policy);
            assert_eq!(label(chain, &Objects::default()), format!("policy of the chain {chain}"));
        }
        assert_eq!(interface_name("_Nqh4HyA73udmyanQI").as_deref(), Some("*"));
    }

    #[test]
    fn a_chain_in_clear_names_its_policy() {
        for (chain, policy) in [
            ("cali-pi-knp/a/b", "NetworkPolicy a/b"),
            ("cali-po-a/knp.default.b", "NetworkPolicy a/b"),
            ("cali-po-default/knp.default.b", "NetworkPolicy default/b"),
            ("filter-cali-pi-default/a/knp.default.b", "NetworkPolicy a/b"),
            ("cali-pi-gnp/default.lock", "GlobalNetworkPolicy default.lock"),
            ("cali-pi-default.lock", "GlobalNetworkPolicy lock"),
            ("cali-pi-default/default.lock", "GlobalNetworkPolicy lock"),
            ("cali-pi-a/default.lock", "Calico NetworkPolicy a/lock"),
            ("filter-cali-pi-edge/a/edge.lock", "Calico NetworkPolicy a/edge.lock"),
            ("filter-cali-pi-adminnetworkpolicy/kanp.adminnetworkpolicy.lock", "AdminNetworkPolicy lock"),
        ] {
            assert_eq!(label(chain, &Objects::default()), policy);
        }
    }

    #[test]
    fn each_releases_comment_names_its_policy() {
        for comment in ["Policy a/knp.default.b ingress", "cali:x; name=y KubernetesNetworkPolicy a/b egress"]
        {
            assert_eq!(from_comment(comment), Some(named(Kind::Kubernetes, "a/b")));
        }
        assert_eq!(from_comment("NetworkPolicy a/b ingress"), Some(named(Kind::Calico, "a/b")));
        assert_eq!(from_comment("KubernetesNetworkPolicy a/a-name-that-nft-cut-sho"), None);
    }
}
