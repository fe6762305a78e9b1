apiVersion: v1
kind: Pod
metadata:
  name: registry
  labels: {app: registry}
spec:
  nodeName: node1
  containers:
    - name: registry
      image: cluster.test/workload:test
      args: [registry, /layout]
      readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
      volumeMounts: [{name: layout, mountPath: /layout, readOnly: true}]
  volumes:
    - name: layout
      hostPath: {path: /shared/registry}
---
apiVersion: v1
kind: Service
metadata: {name: registry}
spec:
  type: NodePort
  selector: {app: registry}
  ports: [{port: 8080, nodePort: 30500}]
