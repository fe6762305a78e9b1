# With no API server to assign them, the clusterIP and the nodePort are spelled out.
apiVersion: v1
kind: Service
metadata:
  name: web
spec:
  type: NodePort
  clusterIP: 10.96.0.10
  ports:
  - name: web
    port: 80
    nodePort: 30080
