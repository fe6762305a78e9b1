# The label ties the backends to their Service, and the port's name to its port.
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
- name: web
  port: 8080
endpoints:
- addresses: [10.244.1.2]
  nodeName: node
- addresses: [10.244.1.3]
  nodeName: node
- addresses: [10.244.1.4]
  nodeName: node
