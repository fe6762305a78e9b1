{{/* The monitoring values, with defaults for a release whose reused values lack them. */}}
{{- define "sluice.monitoring" -}}
{{- $defaults := dict "metrics" dict "podMonitor" dict "prometheusRule" dict "dashboard" dict -}}
{{- merge (deepCopy (.Values.monitoring | default dict)) $defaults | toYaml -}}
{{- end }}

{{/* The address on which Prometheus can reach the metrics, or nothing if they are not exposed. */}}
{{- define "sluice.metricsAddress" -}}
{{- $monitoring := include "sluice.monitoring" . | fromYaml -}}
{{- if or $monitoring.metrics.enabled $monitoring.podMonitor.enabled -}}
{{- if or .Values.dryRun .Values.serviceProxyName -}}
{{- fail "monitoring.metrics and monitoring.podMonitor exclude dryRun and serviceProxyName, which leave the metrics port to kube-proxy" -}}
{{- end -}}
{{- $address := .Values.config.metricsBindAddress | default "0.0.0.0:10249" -}}
{{- if or (regexMatch `^(127\.|\[::1\]|localhost)` $address) (not (regexMatch `^(\[.*\]|[^:]*):[0-9]+$` $address)) -}}
{{- fail (printf "monitoring requires config.metricsBindAddress to be IP:PORT and not a loopback address, but it is %s" $address) -}}
{{- end -}}
{{- $address -}}
{{- end -}}
{{- end }}

{{/* The metadata of a monitoring object. It takes a list of the root context and the object's values. */}}
{{- define "sluice.monitoringMetadata" -}}
{{- $root := first . -}}
{{- $values := last . -}}
{{- $metadata := include "sluice.metadata" $root | fromYaml -}}
{{- $_ := set $metadata "labels" (merge $metadata.labels ($values.labels | default dict)) -}}
{{- $_ := set $metadata "namespace" ($values.namespace | default $root.Release.Namespace) -}}
{{- toYaml $metadata -}}
{{- end }}
