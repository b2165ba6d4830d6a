//! Which of a node's images podpath is streamed into. Its shell runs as root on the host, so it must be the
//! system's own: never one that only some tenant has pulled.

use std::collections::BTreeSet;

use podpath_analysis::kubernetes::{Objects, Phase};

const MAX_TRIED: usize = 4;
/// Parts of the names of images that have a shell, the likeliest first.
const WITH_SHELL: &str = "hardened-kubernetes hardened-calico flannel busybox alpine \
                          klipper cilium bci-base debian ubuntu kube-proxy";
/// calico/node has a shell, but no `head` or `chmod`.
const WITHOUT_TOOLS: [&str; 3] = ["pause", "calico/node", "calico-node"];
const PUBLISHERS: &str = "docker.io/library docker.io/rancher docker.io/calico quay.io/calico registry.k8s.io \
                          registry.suse.com/bci registry.rancher.com/rancher localhost";

pub fn candidates(objects: &Objects, node: &str) -> Vec<String> {
    let system = objects.pods_in("kube-system").flat_map(|pod| &pod.images);
    let mut publishers: BTreeSet<_> = system.map(|image| publisher(&image.name)).collect();
    publishers.extend(PUBLISHERS.split_whitespace().map(str::to_owned));

    let here = objects.pods().filter(|pod| pod.phase == Phase::Running && pod.node.as_deref() == Some(node));
    let running: Vec<_> = here.flat_map(|pod| &pod.images).collect();
    let is_privileged = |image: &str| running.iter().any(|own| own.privileged && own.name == image);
    // A node lists each image by its digest too, and only its 50 largest.
    let listed = objects.node(node).into_iter().flat_map(|node| &node.images);
    let images = running.iter().map(|image| &image.name).chain(listed.filter(|image| !image.contains('@')));
    let usable = |image: &&String| {
        !WITHOUT_TOOLS.iter().any(|part| image.contains(part))
            && (is_privileged(image) || publishers.contains(&publisher(image)))
    };
    let mut known = BTreeSet::new();
    let is_new =
        |image: &&String| known.insert((publisher(image), image.rsplit('/').next().map(str::to_owned)));
    let mut images: Vec<_> = images.filter(usable).filter(is_new).cloned().collect();
    images.sort_by_key(|image| {
        (
            WITH_SHELL.split_whitespace().position(|part| image.contains(part)).unwrap_or(usize::MAX),
            !is_privileged(image),
        )
    });
    images.truncate(MAX_TRIED);
    images
}

/// All before the image's own name, with the parts that a runtime adds by default.
fn publisher(image: &str) -> String {
    let Some((publisher, _)) = image.rsplit_once('/') else { return "docker.io/library".to_owned() };
    let host = publisher.split('/').next().unwrap_or_default();
    if host.contains(['.', ':']) || host == "localhost" {
        publisher.to_owned()
    } else {
        format!("docker.io/{publisher}")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_tenants_image_is_never_run_privileged_whatever_its_name() {
        let pod = |namespace: &str, image: &str| {
            json!({"kind": "Pod", "metadata": {"namespace": namespace, "name": "p"}, "status": {"phase": "Running"},
                   "spec": {"nodeName": "n", "containers": [{"image": image}]}})
        };
        let names = [
            "docker.io/tenant/hardened-kubernetes:1",
            "mirror.test/rke2/pause:3",
            "mirror.test/rke2/busybox:1",
        ];
        let node =
            json!({"kind": "Node", "metadata": {"name": "n"}, "status": {"images": [{"names": names}]}});
        let objects = [node, pod("kube-system", "mirror.test/rke2/coredns:1"), pod("shop", "tenant/busybox")];
        let expected = ["mirror.test/rke2/busybox:1", "mirror.test/rke2/coredns:1"];
        assert_eq!(candidates(&Objects::from_api(&objects).unwrap(), "n"), expected);
    }
}
