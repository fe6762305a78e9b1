---
# Source: sluice/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "sluice"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
---
# Source: sluice/templates/configmap.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: "sluice"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
data:
  config.conf: |
    apiVersion: kubeproxy.config.k8s.io/v1alpha1
    clusterCIDR: ""
    kind: KubeProxyConfiguration
    mode: ""

---
# Source: sluice/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "sluice:kube-system:sluice"
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:node-proxier
subjects:
  - kind: ServiceAccount
    name: "sluice"
    namespace: "kube-system"

---
# Source: sluice/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "sluice"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: sluice
    app.kubernetes.io/instance: "sluice"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: sluice
      app.kubernetes.io/instance: "sluice"
  minReadySeconds: 10 # gives a bad release time to fail after its first sync
  updateStrategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sluice
        app.kubernetes.io/instance: "sluice"
      annotations:
        checksum/config: cbceb51bf1dc42be51134a5851aac8416599c8ba0814655f482024233cae6ae4
    spec:
      serviceAccountName: "sluice"
      priorityClassName: system-node-critical
      hostNetwork: true
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      initContainers:
        # Only the sysctls need full privileges.
        - name: sysctls
          image: "SLUICE_IMAGE"
          imagePullPolicy: IfNotPresent
          args:
            - --config=/etc/sluice/config.conf
            - --init-only
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/sluice, readOnly: true}
      containers:
        - name: sluice
          image: "SLUICE_IMAGE"
          imagePullPolicy: IfNotPresent
          args:
            - --config=/etc/sluice/config.conf
            - --hostname-override=$(NODE_NAME)
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: KUBERNETES_SERVICE_HOST
              value: "API_SERVER_HOST"
            - name: KUBERNETES_SERVICE_PORT
              value: "6443"
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW] # legacy iptables works through a raw socket
          # There is no liveness probe: a restart does not help while the API server is unreachable.
          readinessProbe:
            httpGet: {path: /readyz, port: 10256}
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          volumeMounts:
            - {name: config, mountPath: /etc/sluice, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: run, mountPath: /run/sluice}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
      volumes:
        - name: config
          configMap: {name: "sluice"}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: modules
          hostPath: {path: /lib/modules}
