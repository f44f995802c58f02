{{/* Flags go through the environment, so that `status` and `wait` work under kubectl exec. */}}
{{- define "syncer.env" -}}
{{- $v := .Values -}}
{{- $name := include "syncer.vcluster" . -}}
{{- $home := include "syncer.home" . -}}
{{- $apart := include "syncer.apart" . | empty | not -}}
{{- $flags := dict
  "VCLUSTER_NAME" $name
  "VIRTUAL_KUBECONFIG" (ternary "" "/var/run/vcluster/config" $apart)
  "VIRTUAL_KUBECONFIG_SECRET" (ternary (printf "%s/%s" $home (include "syncer.secret" .)) "" $apart)
  "VIRTUAL_KUBECONFIG_KEY" (ternary $v.vcluster.kubeconfig.key "" $apart)
  "VIRTUAL_CONTEXT" $v.vcluster.kubeconfig.context
  "VIRTUAL_SERVER" (default (printf "https://%s.%s:443" $name $home) $v.vcluster.server)
  "VIRTUAL_NO_PROXY" (empty $v.vcluster.server)
  "VIRTUAL_TLS_SERVER_NAME" $v.vcluster.tlsServerName
  "HOST_NAMESPACE" (prepend $v.extraHostNamespaces $home | uniq | join ",")
  "ALL_HOST_NAMESPACES" $v.allHostNamespaces
  "HOST_CONDITION" (join "," $v.hostConditions)
  "RESERVED_CONDITION" (join "," $v.reservedConditions)
  "TENANT_CONDITION" (join "," $v.tenantConditions)
  "UPWARD_ONLY" $v.upwardOnly
  "CONTROL_PLANE_NAMESPACE" $home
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
  "FOR_WRITER" true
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

{{/* The default CPU limit must not fall below a request that the user has raised. */}}
{{- define "syncer.resources" -}}
{{- $resources := deepCopy .Values.resources -}}
{{- $request := get (default dict $resources.requests) "cpu" | toString -}}
{{- $millicores := ternary (trimSuffix "m" $request | float64) (mulf $request 1000) (hasSuffix "m" $request) -}}
{{- if and (eq (get (default dict $resources.limits) "cpu" | toString) "500m") (gt $millicores 500.0) -}}
{{- $_ := set $resources.limits "cpu" $request -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end -}}

{{/* What the daemon's container and the test's have in common. */}}
{{- define "syncer.container" -}}
image: {{ include "syncer.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
env:
  {{- include "syncer.env" . | trim | nindent 2 }}
resources:
  {{- include "syncer.resources" . | nindent 2 }}
securityContext:
  {{- toYaml .Values.securityContext | nindent 2 }}
volumeMounts:
  {{- if not (include "syncer.apart" .) }}
  # A directory, because a subPath mount would never see a renewed certificate.
  - name: vcluster
    mountPath: /var/run/vcluster
    readOnly: true
  {{- end }}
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
  {{- if not (include "syncer.apart" .) }}
  - name: vcluster
    secret:
      secretName: {{ include "syncer.secret" . | quote }}
      items:
        - key: {{ .Values.vcluster.kubeconfig.key | quote }}
          path: config
  {{- end }}
  {{- with .Values.extraVolumes }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- range $field, $value := pick .Values "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "hostAliases" }}
{{- if $value }}
{{ dict $field $value | toYaml }}
{{- end }}
{{- end }}
{{- end -}}
