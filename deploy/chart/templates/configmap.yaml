{{- if .Values.kubeProxyConfigMap }}
{{- range $field, $value := omit .Values.config "mode" }}
{{- if $value }}
{{- fail (printf "config.%s has no effect with kubeProxyConfigMap: set it in the ConfigMap %s" $field $.Values.kubeProxyConfigMap) }}
{{- end }}
{{- end }}
{{- else -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "sluice.metadata" . | nindent 2 }}
data:
  config.conf: |
    {{- include "sluice.config" . | nindent 4 }}
{{- end }}
