{{- if .Values.prometheusRule.enabled }}
{{- $ours := printf "namespace=%q, job=%q" .Release.Namespace (include "syncer.fullname" .) }}
{{- $vcluster := printf "%s/%s" .Release.Namespace (include "syncer.vcluster" .) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "syncer.metadata" (list . .Values.prometheusRule.labels) | nindent 2 }}
spec:
  groups:
    - name: pod-status-syncer
      rules:
        - alert: PodStatusSyncerNotWriting
          expr: absent(pod_status_syncer_mode{ {{- $ours }}, mode=~"writing|dry-run"} == 1)
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: No replica writes pod status for {{ $vcluster }}. With the plugin on, status stands still.
        - alert: PodStatusSyncerUnhealthy
          expr: max by (namespace, reason) (pod_status_syncer_ready_reason{ {{- $ours }}, reason!="InSync"}) == 1
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: 'Pod status sync for {{ $vcluster }} is unhealthy: {{ "{{ $labels.reason }}" }}.'
        - alert: PodStatusSyncerSlow
          expr: >-
            histogram_quantile(0.99, sum by (namespace, direction, le)
            (rate(pod_status_syncer_sync_lag_seconds_bucket{ {{- $ours -}} }[5m]))) > 5
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: 'Changes in {{ $vcluster }} take over 5s to go {{ "{{ $labels.direction }}" }}.'
        - alert: PodStatusSyncerPodsUnpaired
          expr: max by (namespace, state) (pod_status_syncer_pods{ {{- $ours }}, state=~".*_on_host"}) > 0
          for: 30m
          labels:
            severity: info
          annotations:
            summary: '{{ $vcluster }} has pods that are {{ "{{ $labels.state }}" }}.'
{{- end }}
