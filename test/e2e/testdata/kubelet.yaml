apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
clusterDomain: cluster.local
clusterDNS: [10.96.0.10]
resolvConf: ""
# The node's cgroup has no controllers, and the machine may withhold CAP_SYS_RESOURCE.
cgroupDriver: cgroupfs
cgroupsPerQOS: false
enforceNodeAllocatable: []
featureGates: {KubeletInUserNamespace: true}
oomScoreAdj: 0
maxOpenFiles: 20000
# The disk and the memory are the machine's, and the images cannot be pulled again.
failSwapOn: false
evictionHard: {memory.available: 0%, nodefs.available: 0%, nodefs.inodesFree: 0%, imagefs.available: 0%}
imageGCHighThresholdPercent: 100
