# Configures a node and runs its services, as PID 1. `service stop NAME` holds one down until `service start NAME`.
state=/run/cluster
trap 'touch $state/logs/$NODE.failed' EXIT
export PATH=/opt/kubernetes/bin:$PATH

# What the packages' own scripts would have done.
mkdir -p /etc/cni/net.d /opt/cni/bin /etc/containerd /etc/kubernetes
for tool in iptables ip6tables; do
    for suffix in '' -save -restore; do ln -s xtables-nft-multi /usr/sbin/$tool$suffix; done
done
# No gzip, so that over ssh podpath is sent unpacked.
for applet in grep sed; do ln -s busybox /bin/$applet; done
printf '%s\n' root:x:0:0::/root:/bin/sh sshd:x:100:100::/run/sshd:/bin/false \
    oncall:*:1000:1000::/home/oncall:/bin/sh > /etc/passwd
printf '%s\n' root:x:0: oncall:x:1000: > /etc/group
printf '%s required pam_permit.so\n' auth account session | tee /etc/pam.d/sudo > /etc/pam.d/other
echo 'oncall ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers
printf '%s\n' '127.0.0.1 localhost' "$ADDRESS $NODE" > /etc/hosts
tr -d - < /proc/sys/kernel/random/uuid > /etc/machine-id
: > /etc/resolv.conf

cat > /usr/sbin/service <<'END'
#!/bin/sh -e
case $1 in
stop)
    touch "/run/service/$2.stopped"
    read -r pid < "/run/service/$2.pid"
    kill -9 "$pid"
    ;;
start) rm -f "/run/service/$2.stopped" ;;
*) echo 'usage: service stop|start NAME' >&2; exit 2 ;;
esac
END
chmod +x /usr/sbin/service

supervise() {
    name=${1##*/}
    while :; do
        if [ ! -e "/run/service/$name.stopped" ]; then
            "$@" >> "$state/logs/$NODE.$name" 2>&1 &
            echo $! > "/run/service/$name.pid"
            wait $! || :
        fi
        sleep 0.5
    done &
}

supervise /usr/sbin/sshd -D -e -f /dev/null -h $state/ssh_host -o StrictModes=no \
    -o AuthorizedKeysFile=$state/ssh_user.pub

if [ "$NODE" = "$SERVER" ]; then
    # RKE2's Pod Security under `profile: cis`.
    cat > /etc/kubernetes/admission.yaml <<END
apiVersion: apiserver.config.k8s.io/v1
kind: AdmissionConfiguration
plugins:
- name: PodSecurity
  configuration:
    apiVersion: pod-security.admission.config.k8s.io/v1
    kind: PodSecurityConfiguration
    defaults: {enforce: restricted, enforce-version: latest}
    exemptions: {namespaces: [kube-system]}
END
    key=$state/server.key certificate=$state/server.crt
    supervise etcd --data-dir /run/etcd --quota-backend-bytes 4000000000 --unsafe-no-fsync --log-level warn \
        --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379
    # The watch cache waits for progress notifications that an older etcd never sends.
    supervise kube-apiserver --watch-cache=false \
        --etcd-servers http://127.0.0.1:2379 --advertise-address "$ADDRESS" \
        --service-cluster-ip-range 10.43.0.0/16 --allow-privileged --enable-aggregator-routing \
        --authorization-mode Node,RBAC --token-auth-file $state/tokens.csv \
        --admission-control-config-file /etc/kubernetes/admission.yaml \
        --tls-cert-file $certificate --tls-private-key-file $key \
        --kubelet-client-certificate $certificate --kubelet-client-key $key \
        --kubelet-preferred-address-types InternalIP --service-account-issuer https://kubernetes.default.svc \
        --service-account-key-file $certificate --service-account-signing-key-file $key
fi

cp $state/cni /opt/cni/bin/lab
printf '#!/bin/sh\ncat > /dev/null\necho %s\n' "'{\"cniVersion\": \"0.3.1\"}'" > /opt/cni/bin/loopback
chmod +x /opt/cni/bin/loopback
ln -s /usr/lib/cni/portmap /opt/cni/bin/portmap
cat > /etc/cni/net.d/10-lab.conflist <<END
{"cniVersion": "0.4.0", "name": "lab",
 "plugins": [{"type": "lab"}, {"type": "portmap", "capabilities": {"portMappings": true}}]}
END
cat > /etc/containerd/config.toml <<END
version = 2
disabled_plugins = ["io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.zfs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "lab.test/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
END
supervise containerd
until ctr version > /dev/null 2>&1; do sleep 0.2; done
for image in $state/images/*.tar; do
    ctr --namespace k8s.io images import "$image"
done

until kubectl --kubeconfig $state/admin.yaml get --raw /readyz > /dev/null 2>&1; do sleep 1; done
if [ "$NODE" = "$SERVER" ]; then
    supervise kube-controller-manager --kubeconfig $state/admin.yaml --leader-elect=false --secure-port 0 \
        --root-ca-file $state/ca.crt --service-account-private-key-file $key --node-monitor-grace-period 20s \
        --node-monitor-period 1s
    supervise kube-scheduler --kubeconfig $state/admin.yaml --leader-elect=false --secure-port 0
fi

cp $state/server.crt /etc/kubernetes/kubelet.crt
cat > /etc/kubernetes/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {x509: {clientCAFile: $state/ca.crt}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
clusterDNS: [10.43.0.10]
clusterDomain: cluster.local
tlsCertFile: /etc/kubernetes/kubelet.crt
tlsPrivateKeyFile: $state/server.key
protectKernelDefaults: true
failSwapOn: false
oomScoreAdj: 0
cgroupsPerQOS: false
enforceNodeAllocatable: []
evictionHard: {memory.available: "0%"}
imageGCHighThresholdPercent: 100
localStorageCapacityIsolation: false
nodeLeaseDurationSeconds: 12
nodeStatusUpdateFrequency: 3s
END
supervise kubelet --config /etc/kubernetes/kubelet.yaml --kubeconfig "$state/$NODE.yaml" --node-ip "$ADDRESS"
supervise kube-proxy --kubeconfig $state/admin.yaml --cluster-cidr 10.42.0.0/16 --conntrack-max-per-core 0 \
    --oom-score-adj 0
wait
