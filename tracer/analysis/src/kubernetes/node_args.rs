//! RKE2 and k3s publish each node's whole command line in an annotation. Only three flags are kept of it.

const EGRESS_SELECTOR_MODE: &str = "--egress-selector-mode";
const CLUSTER_DOMAIN: &str = "--cluster-domain";
const BIND_ADDRESS: &str = "--bind-address";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeArgs {
    pub egress_selector_mode: Option<String>,
    pub cluster_domain: Option<String>,
    /// Where the kubelet listens, and so where the agent connects to it.
    pub bind_address: Option<String>,
}

impl NodeArgs {
    pub const ANNOTATIONS: [&str; 2] = ["rke2.io/node-args", "k3s.io/node-args"];

    /// The annotation is a JSON array of words. Of a repeated flag, the last counts.
    pub fn parse(annotation: &str) -> Option<Self> {
        let arguments: Vec<String> = serde_json::from_str(annotation).ok()?;
        let words: Vec<&str> = arguments.iter().flat_map(|argument| argument.splitn(2, '=')).collect();
        let value = |flag: &str| {
            words.windows(2).rev().find_map(|pair| match pair {
                [name, value] if *name == flag => Some((*value).to_owned()),
                _ => None,
            })
        };
        Some(Self {
            egress_selector_mode: value(EGRESS_SELECTOR_MODE),
            cluster_domain: value(CLUSTER_DOMAIN),
            bind_address: value(BIND_ADDRESS),
        })
    }

    /// An annotation with these flags and no others.
    pub fn to_annotation(&self) -> String {
        let flags = [
            (EGRESS_SELECTOR_MODE, &self.egress_selector_mode),
            (CLUSTER_DOMAIN, &self.cluster_domain),
            (BIND_ADDRESS, &self.bind_address),
        ];
        let set = flags.into_iter().filter_map(|(flag, value)| Some([flag, value.as_deref()?]));
        set.flatten().collect::<serde_json::Value>().to_string()
    }
}
