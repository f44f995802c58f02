{{/* The lines for vcluster's values. `pod-status-syncer plugin values` prints their like. */}}
{{- define "syncer.pluginLines" -}}
{{- $v := .Values -}}
{{- $fallback := $v.fallback.enabled -}}
plugins:
  pod-status-syncer:
    image: {{ include "syncer.image" . }}
    imagePullPolicy: {{ $v.image.pullPolicy }}
    command: [/pod-status-syncer]
    args: [plugin, install, /plugins/pod-status-syncer{{ if $fallback }}, --fallback{{ end }}]
    resources:
      requests: {cpu: 10m, memory: 16Mi}
      limits: {cpu: 500m, memory: 64Mi}
    securityContext:
      runAsNonRoot: true
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
    {{- if $fallback }}
    config:
      hostConditions: {{ toJson $v.hostConditions }}
      reservedConditions: {{ toJson $v.reservedConditions }}
      {{- with $v.tenantConditions }}
      tenantConditions: {{ toJson . }}
      {{- end }}
      {{- if $v.upwardOnly }}
      upwardOnly: true
      {{- end }}
      refreshInterval: {{ $v.refreshInterval }}
      workers: {{ int $v.workers }}
      hostQps: {{ int $v.hostQps }}
      hostBurst: {{ int $v.hostBurst }}
      logLevel: {{ $v.logLevel }}
      {{- with $v.fallback.adminPort }}
      adminPort: {{ int . }}
      {{- end }}
      {{- with $v.fallback.memoryLimit }}
      resources: {limits: {memory: {{ . }}}}
      {{- end }}
      {{- with $v.controlPlane.selector }}
      controlPlane: {selector: {{ quote . }}}
      {{- end }}
      {{- if $v.statusResource.enabled }}
      statusResource: {enabled: true, name: {{ include "syncer.statusResource" . | quote }}}
      {{- end }}
    rbac:
      role:
        extraRules:
          - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, list, watch]}
          - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update],
             resourceNames: [pod-status-syncer-{{ include "syncer.vcluster" . }}]}
          {{- if $v.statusResource.enabled }}
          {{- include "syncer.statusRules" . | nindent 10 }}
          {{- end }}
    {{- end }}
{{- end -}}

{{/* What vcluster's workload has: "fallback", "plugin", "stock", or nothing if it cannot be seen. */}}
{{- define "syncer.handover" -}}
{{- $workload := default (include "syncer.vcluster" .) .Values.controlPlane.workload | base -}}
{{- $found := "" -}}
{{- /* A lookup that is forbidden fails the release. Whoever grants our Role may read these. */ -}}
{{- range $kind := ternary (list "StatefulSet" "Deployment") list .Values.rbac.create -}}
{{- with lookup "apps/v1" $kind (include "syncer.home" $) $workload -}}
{{- $found = "stock" -}}
{{- range .spec.template.spec.initContainers -}}
{{- if eq .name "pod-status-syncer" -}}
{{- $found = ternary "fallback" "plugin" (has "--fallback" (default list .args)) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- $found -}}
{{- end -}}
