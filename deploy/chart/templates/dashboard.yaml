{{- $values := (include "sluice.monitoring" . | fromYaml).dashboard -}}
{{- if $values.enabled -}}
{{- $_ := set $values "labels" ($values.labels | default (dict "grafana_dashboard" "1")) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $metadata := include "sluice.monitoringMetadata" (list . $values) | fromYaml }}
  {{- set $metadata "name" (print .Release.Name "-dashboard") | toYaml | nindent 2 }}
data:
  sluice.json: |
    {{- .Files.Get "monitoring/dashboard.json" | nindent 4 }}
{{- end }}
