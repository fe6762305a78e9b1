{{- $mode := .Values.config.mode | default "" -}}
{{- $besideKubeProxy := or .Values.dryRun .Values.serviceProxyName -}}
{{- $privileged := or .Values.privileged (and (eq $mode "ebpf") (not .Values.dryRun)) -}}
{{- $configDirectory := ternary "/etc/sluice" "/var/lib/kube-proxy" (empty .Values.kubeProxyConfigMap) -}}
{{- $surge := not (empty (include "sluice.surges" .)) -}}
{{- if not (or .Values.apiServer.host .Values.apiServer.hosts .Values.kubeProxyConfigMap $besideKubeProxy) -}}
{{- fail "apiServer.host is required: the API server's real name or IP, since a fresh node cannot reach its ClusterIP" -}}
{{- end -}}
{{- if and .Values.serviceProxyName (not (has $mode (list "" "nftables"))) -}}
{{- fail (printf "serviceProxyName requires config.mode to be nftables or empty, not %s" $mode) -}}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "sluice.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "sluice.labels" . | nindent 6 }}
  minReadySeconds: 10 # gives a bad release time to fail after its first sync
  updateStrategy:
    rollingUpdate:
      maxSurge: {{ .Values.maxSurge }}
      maxUnavailable: {{ ternary 0 .Values.maxUnavailable $surge }}
  template:
    metadata:
      labels:
        {{- include "sluice.labels" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        {{- merge (dict "checksum/config" (include "sluice.config" . | sha256sum)) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      {{- if not .Values.dryRun }}
      priorityClassName: system-node-critical
      {{- end }}
      hostNetwork: true
      {{- range $field := list "nodeSelector" "affinity" "tolerations" "imagePullSecrets" }}
      {{- with index $.Values $field }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      {{- if not $besideKubeProxy }}
      initContainers:
        # Only the sysctls need full privileges.
        - name: sysctls
          {{- include "sluice.image" . | nindent 10 }}
          args:
            - --config={{ $configDirectory }}/config.conf
            - --init-only
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: {{ $configDirectory }}, readOnly: true}
      {{- end }}
      containers:
        - name: sluice
          {{- include "sluice.image" . | nindent 10 }}
          args:
            - --config={{ $configDirectory }}/config.conf
            - --hostname-override=$(NODE_NAME)
            {{- with include "sluice.apiServers" . }}
            - {{ print "--api-servers=" . | quote }}
            {{- end }}
            {{- if .Values.dryRun }}
            - --dry-run
            {{- end }}
            {{- with .Values.serviceProxyName }}
            - --service-proxy-name={{ . }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- if .Values.apiServer.host }}
            - name: KUBERNETES_SERVICE_HOST
              value: {{ .Values.apiServer.host | quote }}
            - name: KUBERNETES_SERVICE_PORT
              value: {{ .Values.apiServer.port | quote }}
            {{- end }}
            {{- if .Values.kubeProxyConfigMap }}
            - name: SLUICE_PROXY_MODE
              value: {{ $mode | default "auto" }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- $metricsPort := include "sluice.metricsAddress" . | regexFind "[0-9]+$" }}
          {{- /* On the host network this is a host port, which two overlapping pods could not both declare. */}}
          {{- if and $metricsPort (not $surge) }}
          ports:
            - {name: metrics, containerPort: {{ $metricsPort }}}
          {{- end }}
          securityContext:
            readOnlyRootFilesystem: true
            {{- if $privileged }}
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW] # legacy iptables works through a raw socket
            {{- end }}
          {{- $healthz := .Values.config.healthzBindAddress | default "0.0.0.0:10256" }}
          # There is no liveness probe: a restart does not help while the API server is unreachable.
          readinessProbe:
            {{- if and (not (or $surge $besideKubeProxy .Values.kubeProxyConfigMap)) (regexMatch "^(0\\.0\\.0\\.0|\\[::\\]):[0-9]+$" $healthz) }}
            httpGet: {path: /readyz, port: {{ regexFind "[0-9]+$" $healthz }}}
            {{- else }}
            # The health port is unknown, is unreachable for kubelet, or belongs to kube-proxy or the old pod.
            exec:
              command:
                - sluice
                - ready
                {{- range .Values.extraArgs }}
                {{- if hasPrefix "--admin-socket=" . }}
                - {{ quote . }}
                {{- end }}
                {{- end }}
            timeoutSeconds: 5
            {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: {{ $configDirectory }}, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: run, mountPath: /run/sluice}
            - {name: modules, mountPath: /lib/modules, readOnly: true}
            {{- if $privileged }}
            # For ebpf mode, and for removing what it left.
            - {name: bpf, mountPath: /sys/fs/bpf}
            - {name: cgroup, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: netns, mountPath: /run/netns, readOnly: true, mountPropagation: HostToContainer}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ .Values.kubeProxyConfigMap | default .Release.Name | quote }}}
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        - name: run
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: modules
          hostPath: {path: /lib/modules}
        {{- if $privileged }}
        - name: bpf
          hostPath: {path: /sys/fs/bpf}
        - name: cgroup
          hostPath: {path: /sys/fs/cgroup}
        - name: netns
          hostPath: {path: /run/netns, type: DirectoryOrCreate}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
