{{- if .Values.dashboard.enabled }}
{{- /* The dashboard shows the whole host, so one is enough. Grafana refuses a second with the same uid or title. */}}
{{- $dashboard := .Files.Get "files/dashboard.json" | fromJson }}
{{- $release := printf "%s/%s" .Release.Namespace .Release.Name }}
{{- $_ := set $dashboard "uid" (printf "pod-status-syncer-%s" (sha256sum $release | trunc 12)) }}
{{- $_ := set $dashboard "title" (printf "pod-status-syncer (%s)" $release) }}
{{- range $index, $value := list (include "syncer.home" .) (include "syncer.vcluster" .) }}
{{- $_ := set (index $dashboard.templating.list (add1 $index)) "current" (dict "text" $value "value" $value) }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "syncer.monitoringMetadata" (list . .Values.dashboard.labels) | nindent 2 }}
data:
  {{ $dashboard.uid }}.json: {{ toJson $dashboard | quote }}
{{- end }}
