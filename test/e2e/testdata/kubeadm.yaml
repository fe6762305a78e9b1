apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 192.0.2.1}
nodeRegistration: {criSocket: "unix:///run/containerd/containerd.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: KUBERNETES_VERSION
imageRepository: cluster.test
dns: {imageTag: test}
networking:
  podSubnet: 10.244.0.0/16,fd00:244::/48
  serviceSubnet: 10.96.0.0/12,fd00:96::/108
---
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
mode: iptables
conntrack: {maxPerCore: 0}
oomScoreAdj: 0
