# What `podpath check --image` needs besides rbac.yaml. Each node's pod gets a ConfigMap for its orders and
# its recording, and an account that can use that one ConfigMap.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podpath-image
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, get, list, patch, delete]
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [create, list, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [create, list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podpath-image
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podpath-image}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: podpath}
