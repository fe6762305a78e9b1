{{- $values := (include "sluice.monitoring" . | fromYaml).prometheusRule -}}
{{- if $values.enabled -}}
{{- $page := "docs/troubleshooting.md" -}}
{{- $rules := .Files.Get "monitoring/alerts.yaml" | fromYaml -}}
{{- range $rules.groups }}
{{- range .rules }}
{{- $_ := set .annotations "runbook_url" (replace $page ($values.runbookURL | default $page) .annotations.runbook_url) }}
{{- end }}
{{- end -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "sluice.monitoringMetadata" (list . $values) | nindent 2 }}
spec:
  {{- toYaml $rules | nindent 2 }}
{{- end }}
