{{- define "syncer.podRules" -}}
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch]
{{- if not .Values.upwardOnly }}
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
{{- end }}
{{- $claims := .Values.rbac.resourceClaims }}
{{- if eq (toString $claims) "auto" }}
{{- $claims = false }}
{{- range .Capabilities.APIVersions }}{{ if hasPrefix "resource.k8s.io/" . }}{{ $claims = true }}{{ end }}{{ end }}
{{- end }}
{{- if $claims }}
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get]
{{- end }}
{{- end -}}

{{- define "syncer.homeRules" -}}
{{- $vcluster := include "syncer.vcluster" . -}}
{{- include "syncer.podRules" . }}
# For `wait`, and to tell a vcluster that is scaled to 0.
- apiGroups: [apps]
  resources: [statefulsets, deployments]
  resourceNames: [{{ default $vcluster .Values.controlPlane.workload | base | quote }}]
  verbs: [get]
{{- if include "syncer.apart" . }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ include "syncer.secret" . | quote }}]
  verbs: [get, list, watch]
{{- end }}
{{- if or .Values.leaderElect (not .Values.soleWriter) }}
# RBAC cannot limit create to a name.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [pod-status-syncer-{{ $vcluster }}]
  verbs: [get, update]
{{- end }}
{{- if .Values.statusResource.enabled }}
- apiGroups: [pod-status-syncer.dev]
  resources: [podstatussyncs]
  resourceNames: [{{ include "syncer.statusResource" . | quote }}]
  verbs: [list, watch]
- apiGroups: [pod-status-syncer.dev]
  resources: [podstatussyncs/status]
  resourceNames: [{{ include "syncer.statusResource" . | quote }}]
  verbs: [patch]
{{- end }}
{{- end -}}

{{- if .Values.rbac.create }}
{{- /* An empty namespace stands for the whole cluster. */}}
{{- $elsewhere := ternary (list "") .Values.extraHostNamespaces .Values.allHostNamespaces }}
{{- range $namespace := prepend $elsewhere (include "syncer.home" .) | uniq }}
{{- $home := eq $namespace (include "syncer.home" $) }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
{{- $metadata := include "syncer.metadata" $ | fromYaml }}
{{- if ne $namespace $.Release.Namespace }}
{{- $_ := set $metadata "name" (printf "%s-%s" $.Release.Namespace $metadata.name) }}
{{- $_ := set $metadata "namespace" $namespace }}
{{- if not $namespace }}{{ $_ := unset $metadata "namespace" }}{{ end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  {{- include (ternary "syncer.homeRules" "syncer.podRules" $home) $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $metadata.name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "syncer.serviceAccount" $ | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
