# The image, as you pushed or imported it. One string, "REPOSITORY:TAG", also works.
image:
  # Required.
  repository: ""
  # Defaults to the chart's appVersion.
  tag: ""
  # If set, such as to "sha256:...", it pins the image.
  digest: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

apiServer:
  # The API server's real name or IP. A fresh node cannot reach the ClusterIP of the "kubernetes" Service
  # until Sluice runs on it, so this is required unless hosts, kubeProxyConfigMap, dryRun or serviceProxyName is set.
  host: ""
  # Several API servers to fail over between. Each is a name or an IP, with an optional port.
  hosts: []
  port: 6443

# The fields of a KubeProxyConfiguration. See docs/configuration.md.
config:
  mode: ""
  # The pods' CIDR, or one of each family joined by a comma.
  clusterCIDR: ""

# The name of kube-proxy's ConfigMap, in the release's namespace, to read in place of "config".
# Only config.mode still applies. If it is empty, Sluice selects the mode.
kubeProxyConfigMap: ""

# Run beside kube-proxy and write nothing. See docs/trial.md.
dryRun: false
# Run beside kube-proxy and serve only the Services with this service.kubernetes.io/service-proxy-name label.
serviceProxyName: ""

# See docs/observing.md. Each object also takes "namespace", which defaults to the release's.
monitoring:
  metrics:
    # Serve the metrics, without authentication, on config.metricsBindAddress or else 0.0.0.0:10249.
    # With kubeProxyConfigMap, set metricsBindAddress to that address in the ConfigMap.
    enabled: false
  # These two require the Prometheus operator. Give them the labels that your Prometheus selects.
  podMonitor:
    # Implies metrics.enabled.
    enabled: false
    labels: {}
    interval: ""
  prometheusRule:
    enabled: false
    labels: {}
    # The URL at which your team reads docs/troubleshooting.md. Each alert links to its section.
    runbookURL: ""
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
    # Defaults to grafana_dashboard: "1".
    labels: {}

extraArgs: []
extraEnv: []
extraVolumes: []
# Mounted in the proxy's container.
extraVolumeMounts: []

# Run the proxy itself with full privileges. The ebpf mode always does.
privileged: false

resources:
  requests:
    cpu: 50m
    memory: 64Mi

nodeSelector:
  kubernetes.io/os: linux
affinity: {}
tolerations:
  - operator: Exists
podAnnotations: {}
podLabels: {}
maxUnavailable: 1
# If not 0, it replaces maxUnavailable: each new pod starts beside the old one, and takes over when that has exited.
maxSurge: 0
