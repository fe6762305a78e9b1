{{- define "sluice.labels" -}}
app.kubernetes.io/name: sluice
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sluice.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "sluice.labels" . | nindent 2 }}
{{- end }}

{{- define "sluice.config" -}}
{{- $fixed := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" -}}
{{- with include "sluice.metricsAddress" . }}{{ $_ := set $fixed "metricsBindAddress" . }}{{ end -}}
{{ merge $fixed .Values.config | toYaml }}
{{- end }}

{{/* Not empty if a new pod starts beside the old one. */}}
{{- define "sluice.surges" -}}
{{- if not (has (toString .Values.maxSurge) (list "0" "0%")) }}true{{ end -}}
{{- end }}

{{- define "sluice.imageReference" -}}
{{- $message := "image is required: set image.repository to the Sluice image, as you pushed or imported it" -}}
{{- $image := .Values.image -}}
{{- if kindIs "map" $image -}}
{{ required $message $image.repository }}:{{ $image.tag | default .Chart.AppVersion }}{{ with $image.digest }}@{{ . }}{{ end }}
{{- else -}}
{{ required $message $image }}
{{- end -}}
{{- end }}

{{- define "sluice.image" -}}
image: {{ include "sluice.imageReference" . | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{/* The value of --api-servers: each of apiServer.hosts as HOST:PORT. */}}
{{- define "sluice.apiServers" -}}
{{- range $index, $host := .Values.apiServer.hosts -}}
{{- if $index }},{{ end -}}
{{- if regexMatch `^(\[.*\]|[^:]*):[0-9]+$|^https://` $host -}}
{{ $host }}
{{- else if contains ":" $host -}}
[{{ trimAll "[]" $host }}]:{{ $.Values.apiServer.port }}
{{- else -}}
{{ $host }}:{{ $.Values.apiServer.port }}
{{- end -}}
{{- end -}}
{{- end }}
