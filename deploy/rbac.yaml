# The least that `podpath check` needs, for the group "podpath". Change the subjects to your own.
# `podpath can-reach` needs only the ClusterRole, which is read-only.
# Whoever may create pods in kube-system can become root on every node, so grant this as you would that.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podpath
rules:
  - apiGroups: [""]
    resources: [nodes, namespaces, pods, services]
    verbs: [list]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
  # Optional: the other kinds of policy, and what they refer to.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [list]
  - apiGroups: [crd.projectcalico.org, projectcalico.org]
    resources:
      [globalnetworkpolicies, networkpolicies, stagedglobalnetworkpolicies, stagednetworkpolicies,
       stagedkubernetesnetworkpolicies, tiers, hostendpoints, globalnetworksets, networksets, ippools,
       felixconfigurations, clusterinformations]
    verbs: [list]
  - apiGroups: [policy.networking.k8s.io]
    resources: [adminnetworkpolicies, baselineadminnetworkpolicies, clusternetworkpolicies]
    verbs: [list]
  - apiGroups: [cilium.io]
    resources: [ciliumnetworkpolicies, ciliumclusterwidenetworkpolicies]
    verbs: [list]
  - apiGroups: [crd.antrea.io]
    resources: [networkpolicies, clusternetworkpolicies]
    verbs: [list]
  # For the target ingress/….
  - apiGroups: [networking.k8s.io]
    resources: [ingresses, ingressclasses]
    verbs: [list]
  # For the targets metrics, apiservice/… and cluster.
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [list]
  # For the targets webhook/… and cluster.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podpath
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podpath}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: podpath}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podpath
  namespace: kube-system
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, delete]
  # Optional: the cluster's public CA, to verify the kubelets' and the API servers' certificates.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kube-root-ca.crt]
    verbs: [get]
  # Not needed with --image.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podpath
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podpath}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: podpath}
