# The conntrack limits belong to the whole machine, so no proxy may be configured to raise them.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: conntrack-limits}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, UPDATE]}
  validations:
    - expression: "!has(object.data) || !('config.conf' in object.data) || object.data['config.conf'].contains('maxPerCore: 0')"
      message: "config.conf must set conntrack.maxPerCore to 0 in this cluster"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: conntrack-limits}
spec: {policyName: conntrack-limits, validationActions: [Deny]}
---
# The cluster has no upstream resolver.
apiVersion: v1
kind: ConfigMap
metadata: {name: coredns, namespace: kube-system}
data:
  Corefile: |
    cluster.local in-addr.arpa ip6.arpa {
        errors
        health
        ready
        kubernetes {
            pods insecure
        }
    }
    . {
        template ANY ANY {
            rcode NXDOMAIN
        }
    }
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web, namespace: default}
spec:
  replicas: 2
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
      annotations: {kubernetes.io/ingress-bandwidth: 100M}
    spec:
      nodeSelector: {pool: main}
      containers:
        - name: web
          image: cluster.test/workload:test
          args: [server]
          # The host port also spreads the replicas over the nodes.
          ports: [{containerPort: 8080, hostPort: 8888}]
          startupProbe: {tcpSocket: {port: 8080}, periodSeconds: 1, failureThreshold: 60}
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: default}
spec:
  type: NodePort
  selector: {app: web}
  ipFamilyPolicy: RequireDualStack
  clusterIP: 10.96.0.80
  clusterIPs: [10.96.0.80, "fd00:96::80"]
  ports:
    - {name: tcp, port: 80, targetPort: 8080, nodePort: 30080}
    - {name: udp, port: 80, targetPort: 8080, nodePort: 30080, protocol: UDP}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: client, namespace: default}
spec:
  selector:
    matchLabels: {app: client}
  template:
    metadata:
      labels: {app: client}
    spec:
      containers:
        - name: client
          image: cluster.test/workload:test
          args: [client, "web.default.svc.cluster.local.:80", "[fd00:96::80]:80"]
---
# Gives kube-proxy a KUBE-SVC chain in IPv6 while "web" has been moved to another proxy.
apiVersion: v1
kind: Service
metadata: {name: unmoved, namespace: default}
spec:
  selector: {app: web}
  ipFamilyPolicy: RequireDualStack
  clusterIP: 10.96.0.81
  clusterIPs: [10.96.0.81, "fd00:96::81"]
  ports: [{port: 80, targetPort: 8080}]
