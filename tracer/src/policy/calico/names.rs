//! What Calico's chains are, and which policy one stands for, from Calico 3.26 on.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest, Sha256};

use crate::netfilter::Chain;
use crate::policy::Side;
use crate::policy::objects::{Name, Objects};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role<'a> {
    /// All that goes to, or comes from, the pod behind this veth.
    Workload(Side, &'a str),
    /// The same for one of the node's own devices.
    HostEndpoint,
    /// With the policy's id, or `_` and the start of its hash.
    Policy(Side, &'a str),
    /// Several policies with one selector.
    Group,
    Profile,
    Other,
}

impl<'a> Role<'a> {
    /// None for a chain that is not Calico's. In nftables mode, the table's old name comes first.
    pub fn of(chain: &'a str) -> Option<Self> {
        let bare = ["filter-", "mangle-", "raw-", "nat-"].iter().find_map(|table| chain.strip_prefix(table));
        let name = bare.unwrap_or(chain).strip_prefix("cali-")?;
        Some(match name.split_once('-').unwrap_or((name, "")) {
            ("tw", veth) => Self::Workload(Side::Ingress, veth),
            ("fw", veth) => Self::Workload(Side::Egress, veth),
            ("fh" | "th" | "fhfw" | "thfw", _) => Self::HostEndpoint,
            ("pi", id) => Self::Policy(Side::Ingress, id),
            ("po", id) => Self::Policy(Side::Egress, id),
            ("gi" | "go", _) => Self::Group,
            ("pri" | "pro", _) => Self::Profile,
            _ => Self::Other,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Policy {
    Kubernetes(Name),
    /// One of Calico's own kinds, or an AdminNetworkPolicy.
    Other(String),
    /// Known only by its chain.
    Unnamed(String),
}

impl Policy {
    /// By the comment on the chain's first rule, or else by the chain's name.
    pub fn of(chain: &Chain, objects: &Objects) -> Option<Self> {
        let Role::Policy(_, id) = Role::of(&chain.name)? else { return None };
        let comments = chain.rules.first().into_iter().flat_map(|rule| &rule.comments);
        let commented = comments.filter_map(|comment| Self::from_comment(comment)).next();
        let named = commented.or_else(|| match id.strip_prefix('_') {
            Some(hash) => unhashed(hash, objects),
            None => Some(Self::from_id(id)),
        });
        Some(named.unwrap_or_else(|| Self::Unnamed(chain.name.clone())))
    }

    /// A comment that nftables cut short has lost its last word, and perhaps part of the name.
    fn from_comment(comment: &str) -> Option<Self> {
        let words: Vec<_> = comment.split([' ', ';']).collect();
        words.windows(3).find_map(|words| match *words {
            ["KubernetesNetworkPolicy", name, "ingress" | "egress"] => {
                Some(Self::from_id(&format!("knp/{name}")))
            }
            ["Policy", id, "ingress" | "egress"] => Some(Self::from_id(id)),
            [kind, name, "ingress" | "egress"] if kind.ends_with("Policy") => {
                Some(Self::Other(name.to_owned()))
            }
            _ => None,
        })
    }

    fn from_id(id: &str) -> Self {
        let parts: Vec<_> = id.split('/').collect();
        match *parts.as_slice() {
            ["knp", namespace, name] => Self::Kubernetes(Name::new(namespace, name)),
            [.., namespace, name] if let Some(name) = name.strip_prefix("knp.default.") => {
                Self::Kubernetes(Name::new(namespace, name))
            }
            ["np", namespace, name] => Self::Other(format!("{namespace}/{name}")),
            ["gnp" | "kcnp", name] => Self::Other(name.to_owned()),
            _ => Self::Other(id.to_owned()),
        }
    }

    pub fn name(&self) -> Option<String> {
        match self {
            Self::Kubernetes(name) => Some(name.to_string()),
            Self::Other(name) => Some(name.clone()),
            Self::Unnamed(_) => None,
        }
    }
}

/// A hash can't be undone, but it can be recognised. The id changed form in 3.29 and in 3.32.
fn unhashed(hash: &str, objects: &Objects) -> Option<Policy> {
    let has_hash =
        |id: &String| hash.len() >= 16 && URL_SAFE_NO_PAD.encode(Sha256::digest(id)).starts_with(hash);
    let found = objects.policies().find(|policy| {
        let Name { namespace, name } = &policy.name;
        let old = format!("{namespace}/knp.default.{name}");
        [format!("default/{old}"), format!("knp/{namespace}/{name}"), old].iter().any(has_hash)
    });
    found.map(|policy| Policy::Kubernetes(policy.name.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(chain: &str, objects: &Objects) -> Option<Policy> {
        let mut bare = Chain::default();
        bare.name = chain.to_owned();
        Policy::of(&bare, objects)
    }

    fn kubernetes(namespace: &str, name: &str) -> Option<Policy> {
        Some(Policy::Kubernetes(Name::new(namespace, name)))
    }

    /// These chain names are from real nodes, with Calico 3.28, 3.30 and 3.32.
    #[test]
    fn a_hashed_chain_is_recognised_by_the_objects() {
        let policy = |namespace, name| {
            format!("kind: NetworkPolicy\nmetadata: {{namespace: {namespace}, name: {name}}}\n")
        };
        let both = policy("calico-apiserver", "allow-apiserver") + &policy("fds-app", "default-deny-all");
        let objects = Objects::from_text(&both).unwrap();
        for chain in ["cali-pi-_3CJ_GmvE9pcCktVJ2ep", "cali-po-_FDiLImilezd09cpg5ci"] {
            assert_eq!(named(chain, &objects), kubernetes("calico-apiserver", "allow-apiserver"));
            assert_eq!(named(chain, &Objects::default()), Some(Policy::Unnamed(chain.to_owned())));
        }
        assert_eq!(
            named("cali-pi-_teObA_5G4HnncrxaM_l", &objects),
            kubernetes("fds-app", "default-deny-all")
        );
    }

    #[test]
    fn a_chain_in_clear_names_its_policy() {
        let none = Objects::default();
        for chain in ["cali-pi-knp/a/b", "cali-po-a/knp.default.b", "filter-cali-pi-default/a/knp.default.b"]
        {
            assert_eq!(named(chain, &none), kubernetes("a", "b"), "{chain}");
        }
        assert_eq!(named("cali-pi-gnp/lock", &none), Some(Policy::Other("lock".into())));
        assert_eq!(named("cali-pri-kns.a", &none), None);
    }

    #[test]
    fn each_releases_comment_names_its_policy() {
        for comment in ["Policy a/knp.default.b ingress", "cali:x; KubernetesNetworkPolicy a/b egress"] {
            assert_eq!(Policy::from_comment(comment), kubernetes("a", "b"));
        }
        assert_eq!(Policy::from_comment("NetworkPolicy a/b ingress"), Some(Policy::Other("a/b".into())));
        assert_eq!(Policy::from_comment("KubernetesNetworkPolicy a/a-name-that-nft-cut-sho"), None);
        assert_eq!(Policy::from_comment("Profile kns.a ingress"), None);
    }
}
