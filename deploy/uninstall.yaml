# Removes Sluice's state from every node's kernel, and leaves kube-proxy's.
# Apply it once kube-proxy is serving again, and delete it once it has rolled out.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: sluice-uninstall
  namespace: kube-system
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: sluice-uninstall}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sluice-uninstall}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      initContainers:
        - name: uninstall
          image: SLUICE_IMAGE
          args: [uninstall]
          securityContext: {privileged: true}
          volumeMounts:
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: sys-fs, mountPath: /sys/fs} # what ebpf mode has pinned, and attached to the cgroup
      containers:
        # A DaemonSet's pod must stay up; this one is ready once the node is clean.
        - name: done
          image: SLUICE_IMAGE
          command: [sh, -c, read line]
          stdin: true
          securityContext:
            runAsUser: 65534
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: sys-fs
          hostPath: {path: /sys/fs}
