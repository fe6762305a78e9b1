{{- $values := (include "sluice.monitoring" . | fromYaml).podMonitor -}}
{{- if $values.enabled -}}
{{- $port := include "sluice.metricsAddress" . | regexFind "[0-9]+$" -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "sluice.monitoringMetadata" (list . $values) | nindent 2 }}
spec:
  namespaceSelector:
    matchNames: [{{ .Release.Namespace | quote }}]
  selector:
    matchLabels:
      {{- include "sluice.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - path: /metrics
      {{- with $values.interval }}
      interval: {{ . }}
      {{- end }}
      {{- if include "sluice.surges" . }}
      relabelings:
        # The pod declares no port, so Prometheus has only its IP.
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: sluice}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "([^:]+)", targetLabel: __address__, replacement: "${1}:{{ $port }}"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[${1}]:{{ $port }}"}
      {{- else }}
      port: metrics
      relabelings:
      {{- end }}
        # The alerts and the dashboard then name the node.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        - {action: replace, targetLabel: job, replacement: sluice}
{{- end }}
