# Runs `podpath check cluster` every 15 minutes. Apply rbac.yaml and rbac-image.yaml first, and put podpath's image on
# the nodes or in your registry. A Job fails unless its check passes, and its log is the result as JSON.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: podpath-cron
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podpath-cron
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: podpath}
subjects:
  - {kind: ServiceAccount, namespace: kube-system, name: podpath-cron}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podpath-cron
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podpath}
subjects:
  - {kind: ServiceAccount, namespace: kube-system, name: podpath-cron}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podpath-cron-image
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: podpath-image}
subjects:
  - {kind: ServiceAccount, namespace: kube-system, name: podpath-cron}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: podpath-check
  namespace: kube-system
spec:
  schedule: "*/15 * * * *"
  concurrencyPolicy: Forbid
  failedJobsHistoryLimit: 3
  jobTemplate:
    spec:
      backoffLimit: 0
      activeDeadlineSeconds: 600
      template:
        spec:
          serviceAccountName: podpath-cron
          restartPolicy: Never
          # So that it still runs when the pod network is what fails.
          hostNetwork: true
          securityContext: {runAsNonRoot: true, runAsUser: 65534, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: podpath
              image: localhost/podpath:0.1.0
              args: [check, cluster, --image=localhost/podpath:0.1.0, --quiet, --output=json]
              resources:
                requests: {cpu: 50m, memory: 128Mi}
                limits: {memory: 1Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
          volumes:
            - {name: tmp, emptyDir: {}}
