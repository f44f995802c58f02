{{/* Flags go through the environment, so that `status` and `wait` work under kubectl exec. */}}
{{- define "syncer.env" -}}
{{- $v := .Values -}}
{{- $name := include "syncer.vcluster" . -}}
{{- $flags := dict
  "VCLUSTER_NAME" $name
  "VIRTUAL_KUBECONFIG" "/var/run/vcluster/config"
  "VIRTUAL_CONTEXT" $v.vcluster.kubeconfig.context
  "VIRTUAL_SERVER" (default (printf "https://%s.%s:443" $name .Release.Namespace) $v.vcluster.server)
  "VIRTUAL_TLS_SERVER_NAME" $v.vcluster.tlsServerName
  "HOST_NAMESPACE" (prepend $v.extraHostNamespaces .Release.Namespace | uniq | join ",")
  "ALL_HOST_NAMESPACES" $v.allHostNamespaces
  "HOST_CONDITION" (join "," $v.hostConditions)
  "RESERVED_CONDITION" (join "," $v.reservedConditions)
  "CONTROL_PLANE_NAMESPACE" .Release.Namespace
  "CONTROL_PLANE_WORKLOAD" $v.controlPlane.workload
  "CONTROL_PLANE_SELECTOR" $v.controlPlane.selector
  "CONTROL_PLANE_LEASE" $v.controlPlane.lease
  "SKIP_CONTROL_PLANE_LEASE" $v.controlPlane.skipLease
  "SOLE_WRITER" $v.soleWriter
  "DRY_RUN" $v.dryRun
  "LEADER_ELECT" $v.leaderElect
  "WAIT_FOR_CONTROL_PLANE" $v.waitForControlPlane
  "REFRESH_INTERVAL" $v.refreshInterval
  "WORKERS" (int $v.workers)
  "HOST_QPS" (int $v.hostQps)
  "HOST_BURST" (int $v.hostBurst)
  "ADMIN_ADDRESS" (printf ":%d" (int $v.adminPort))
  "STATUS_RESOURCE" (ternary (include "syncer.statusResource" .) "" $v.statusResource.enabled)
  "LOG_LEVEL" $v.logLevel
  "LOG_FORMAT" $v.logFormat
-}}
{{- range $flag, $value := $flags }}
{{- if $value }}
- name: POD_STATUS_SYNCER_{{ $flag }}
  value: {{ $value | quote }}
{{- end }}
{{- end }}
{{- with $v.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* What the daemon's container and the test's have in common. */}}
{{- define "syncer.container" -}}
image: {{ include "syncer.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  {{- include "syncer.env" . | trim | nindent 2 }}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  {{- toYaml .Values.securityContext | nindent 2 }}
volumeMounts:
  # A directory, because a subPath mount would never see a renewed certificate.
  - name: vcluster
    mountPath: /var/run/vcluster
    readOnly: true
  {{- with .Values.extraVolumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end -}}

{{/* What their pods have in common. */}}
{{- define "syncer.pod" -}}
serviceAccountName: {{ include "syncer.serviceAccount" . | quote }}
# A Service called pod-status-syncer would otherwise set variables with the prefix of our flags.
enableServiceLinks: false
securityContext:
  {{- toYaml .Values.podSecurityContext | nindent 2 }}
volumes:
  - name: vcluster
    secret:
      secretName: {{ default (printf "vc-%s" (include "syncer.vcluster" .)) .Values.vcluster.kubeconfig.secretName | quote }}
      items:
        - key: {{ .Values.vcluster.kubeconfig.key | quote }}
          path: config
  {{- with .Values.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- range $field, $value := pick .Values "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "hostAliases" }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- end -}}
