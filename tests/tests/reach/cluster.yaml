apiVersion: v1
kind: Node
metadata:
  name: server-1
  annotations: {projectcalico.org/IPv4Address: 172.31.1.10/24, projectcalico.org/IPv4VXLANTunnelAddr: 10.42.0.0}
status: {addresses: [{type: InternalIP, address: 172.31.1.10}]}
---
apiVersion: v1
kind: Node
metadata:
  name: server-2
  annotations: {projectcalico.org/IPv4Address: 172.31.2.11/24, projectcalico.org/IPv4VXLANTunnelAddr: 10.42.1.0}
status: {addresses: [{type: InternalIP, address: 172.31.2.11}]}
---
apiVersion: v1
kind: Node
metadata:
  name: agent-1
  annotations: {projectcalico.org/IPv4Address: 172.31.1.12/24, projectcalico.org/IPv4VXLANTunnelAddr: 10.42.2.0}
status: {addresses: [{type: InternalIP, address: 172.31.1.12}]}
---
apiVersion: v1
kind: Namespace
metadata: {name: kube-system, labels: {team: ops}}
---
apiVersion: v1
kind: Namespace
metadata: {name: shop, labels: {team: shop}}
---
apiVersion: v1
kind: Pod
metadata:
  name: metrics-server-5d9f-a
  namespace: kube-system
  labels: {app: metrics-server, pod-template-hash: 5d9f}
  ownerReferences: [{kind: ReplicaSet, name: metrics-server-5d9f}]
spec: {nodeName: server-1, containers: [{ports: [{name: https, containerPort: 10250}]}]}
status: {phase: Running, podIP: 10.42.0.5}
---
apiVersion: v1
kind: Pod
metadata:
  name: coredns-7c4b-a
  namespace: kube-system
  labels: {k8s-app: kube-dns, pod-template-hash: 7c4b}
  ownerReferences: [{kind: ReplicaSet, name: coredns-7c4b}]
spec: {nodeName: agent-1, containers: [{ports: [{containerPort: 53, protocol: UDP}, {containerPort: 53}]}]}
status: {phase: Running, podIP: 10.42.2.5}
---
apiVersion: v1
kind: Pod
metadata:
  name: exporter-a
  namespace: kube-system
  labels: {app: exporter}
  ownerReferences: [{kind: DaemonSet, name: exporter}]
spec: {nodeName: agent-1, hostNetwork: true, containers: [{ports: [{containerPort: 9100}]}]}
status: {phase: Running, podIP: 172.31.1.12}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-6b8d-a
  namespace: shop
  labels: {app: web, pod-template-hash: 6b8d}
  ownerReferences: [{kind: ReplicaSet, name: web-6b8d}]
spec: {nodeName: server-2, containers: [{ports: [{name: http, containerPort: 8080}]}]}
status: {phase: Running, podIP: 10.42.1.10}
---
apiVersion: v1
kind: Pod
metadata:
  name: web-6b8d-b
  namespace: shop
  labels: {app: web, pod-template-hash: 6b8d}
  ownerReferences: [{kind: ReplicaSet, name: web-6b8d}]
spec: {nodeName: agent-1, containers: [{ports: [{name: http, containerPort: 8080}]}]}
status: {phase: Running, podIP: 10.42.2.10}
---
apiVersion: v1
kind: Pod
metadata:
  name: db-0
  namespace: shop
  labels: {app: db, role: leader}
  ownerReferences: [{kind: StatefulSet, name: db}]
spec: {nodeName: server-1, serviceAccountName: store, containers: [{ports: [{name: sql, containerPort: 5432}]}]}
status: {phase: Running, podIP: 10.42.0.20}
---
apiVersion: v1
kind: Pod
metadata:
  name: db-1
  namespace: shop
  labels: {app: db, role: follower}
  ownerReferences: [{kind: StatefulSet, name: db}]
spec: {nodeName: agent-1, serviceAccountName: store, containers: [{ports: [{name: sql, containerPort: 5432}]}]}
status: {phase: Running, podIP: 10.42.2.20}
---
apiVersion: v1
kind: Service
metadata: {name: kubernetes, namespace: default}
spec: {clusterIP: 10.43.0.1, ports: [{port: 443}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kubernetes, namespace: default, labels: {kubernetes.io/service-name: kubernetes}}
ports: [{port: 6443}]
endpoints: [{addresses: [172.31.1.10]}, {addresses: [172.31.2.11]}]
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec: {clusterIP: 10.43.0.10, ports: [{name: udp, port: 53, protocol: UDP}, {name: tcp, port: 53}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kube-dns, namespace: kube-system, labels: {kubernetes.io/service-name: kube-dns}}
ports: [{name: udp, port: 53, protocol: UDP}, {name: tcp, port: 53}]
endpoints: [{addresses: [10.42.2.5]}]
---
apiVersion: v1
kind: Service
metadata: {name: metrics-server, namespace: kube-system}
spec: {clusterIP: 10.43.0.20, ports: [{port: 443}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: metrics-server, namespace: kube-system, labels: {kubernetes.io/service-name: metrics-server}}
ports: [{port: 10250}]
endpoints: [{addresses: [10.42.0.5]}]
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec: {clusterIP: 10.43.0.30, type: NodePort, ports: [{name: http, port: 80, nodePort: 30080}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web, namespace: shop, labels: {kubernetes.io/service-name: web}}
ports: [{name: http, port: 8080}]
endpoints: [{addresses: [10.42.1.10]}, {addresses: [10.42.2.10]}]
---
apiVersion: v1
kind: Service
metadata: {name: db, namespace: shop}
spec: {clusterIP: 10.43.0.40, ports: [{port: 5432}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: db, namespace: shop, labels: {kubernetes.io/service-name: db}}
ports: [{port: 5432}]
endpoints: [{addresses: [10.42.0.20]}, {addresses: [10.42.2.20], conditions: {ready: false}}]
---
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1beta1.metrics.k8s.io}
spec: {service: {namespace: kube-system, name: metrics-server}}
