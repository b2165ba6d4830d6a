# One trace on one node, by hand. Set nodeName, the image and the arguments, then:
#   kubectl create -f debug-pod.yaml && kubectl -n kube-system logs -f podpath-debug
#   kubectl delete -f debug-pod.yaml
apiVersion: v1
kind: Pod
metadata:
  name: podpath-debug
  # RKE2's CIS profile admits privileged pods here, and not in "default".
  namespace: kube-system
spec:
  nodeName: NODE
  hostNetwork: true
  hostPID: true
  restartPolicy: Never
  activeDeadlineSeconds: 3600
  automountServiceAccountToken: false
  tolerations:
    - operator: Exists
  containers:
    - name: podpath
      image: localhost/podpath:0.1.0
      args: [trace, --port=10250, --duration=60s]
      securityContext:
        privileged: true
        runAsUser: 0
      volumeMounts:
        # The node's own iptables and nft are run from here.
        - {name: host, mountPath: /host, readOnly: true}
  volumes:
    - name: host
      hostPath: {path: /}
