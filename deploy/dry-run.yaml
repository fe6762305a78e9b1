# Runs Sluice beside the kube-proxy of a kubeadm cluster, with its configuration and credentials, and changes nothing on the nodes.
# See docs/trial.md. For other clusters, install the chart with dryRun=true.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice-dry-run
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sluice-dry-run}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sluice-dry-run}
    spec:
      serviceAccountName: kube-proxy
      hostNetwork: true
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      containers:
        - name: sluice
          image: SLUICE_IMAGE
          args:
            - --dry-run
            - --config=/var/lib/kube-proxy/config.conf
            - --hostname-override=$(NODE_NAME)
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: SLUICE_PROXY_MODE
              value: auto
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW] # required even to read conntrack and the rules
          readinessProbe:
            exec:
              command: [sluice, ready]
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          volumeMounts:
            - {name: config, mountPath: /var/lib/kube-proxy, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: run, mountPath: /run/sluice}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
      volumes:
        - name: config
          configMap: {name: kube-proxy}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: modules
          hostPath: {path: /lib/modules}
