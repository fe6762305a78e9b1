apiVersion: v2
name: sluice
description: A Kubernetes service proxy that replaces kube-proxy
type: application
# "make dist" sets both versions in the packaged chart.
version: 0.2.0
appVersion: v0.0.0-devel
# The suffix admits the versions of managed clusters, such as v1.34.1-eks-113cf36.
kubeVersion: ">=1.25.0-0"
