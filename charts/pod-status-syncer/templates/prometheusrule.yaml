{{- if .Values.prometheusRule.enabled }}
{{- $home := include "syncer.home" . }}
{{- $name := include "syncer.vcluster" . }}
{{- $deployment := printf "namespace=%q, deployment=%q" .Release.Namespace (include "syncer.fullname" .) }}
{{- $rules := .Files.Get "files/alerts.yaml"
  | replace `vcluster!=""` (printf "vcluster_namespace=%q, vcluster=%q" $home $name)
  | replace `pod!=""` (printf "namespace=%q, pod=~\"%s-([0-9]+|[a-z0-9]{5,10}-[a-z0-9]{5})\"" $home $name)
  | replace `deployment!=""` $deployment
  | replace `deployment=~".*pod-status-syncer.*"` $deployment }}
{{- /* This release knows whether it has a fallback, so kube-state-metrics need not show that. */}}
{{- if or .Values.soleWriter (not (include "syncer.fallback" . | fromJson).enabled) }}
{{- $rules = regexReplaceAll ".*kube_deployment_annotations.*\n" $rules "" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "syncer.monitoringMetadata" (list . .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- (fromYaml $rules).spec | toYaml | nindent 2 }}
{{- end }}
