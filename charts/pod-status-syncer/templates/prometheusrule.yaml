{{- if .Values.prometheusRule.enabled }}
{{- $ours := printf "namespace=%q, job=%q" .Release.Namespace (include "syncer.fullname" .) }}
{{- $home := include "syncer.home" . }}
{{- $vcluster := printf "%s/%s" $home (include "syncer.vcluster" .) }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "syncer.monitoringMetadata" (list . .Values.prometheusRule.labels) | nindent 2 }}
spec:
  groups:
    - name: pod-status-syncer
      rules:
        - alert: PodStatusSyncerNotWriting
          # No metric shows the plugin's fallback, so with no daemon to scrape this goes by fallback.enabled.
          # If that is off, kube-state-metrics can still show that no pod has the plugin, so that nothing is handed over.
          expr: >-
            absent(pod_status_syncer_state{ {{- $ours }}, state!~"frozen|standby"} == 1)
            {{- if .Values.soleWriter }}
            {{- else if (include "syncer.fallback" . | fromJson).enabled }}
            and on () pod_status_syncer_state{ {{- $ours -}} }
            {{- else }}
            unless on () (absent(kube_pod_init_container_info{namespace="{{ $home }}", container="pod-status-syncer"})
            and on () kube_lease_owner{namespace="{{ $home }}"}
            and on () absent(pod_status_syncer_state{ {{- $ours -}} }))
            {{- end }}
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: Nothing writes pod status for {{ $vcluster }}, so it stands still.
        - alert: PodStatusSyncerDaemonDown
          expr: >-
            absent(pod_status_syncer_state{ {{- $ours -}} })
            or on () max(pod_status_syncer_state{ {{- $ours }}, state="fallback"}) == 1
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: No daemon writes for {{ $vcluster }}. The fallback syncs pod status, if it is on.
        - alert: PodStatusSyncerRolloutStuck
          expr: max by (namespace) (pod_status_syncer_state{ {{- $ours }}, state="rolling-out"}) == 1
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: '{{ $vcluster }} has replicas with the plugin and without. No rule is sure to hold.'
        - alert: PodStatusSyncerUnhealthy
          expr: >-
            max by (namespace, reason) (pod_status_syncer_ready_reason{ {{- $ours }}, reason!="InSync"}) == 1
            unless on () (pod_status_syncer_state{ {{- $ours }}, state=~"not-adopted|rolling-out|scaled-to-zero"} == 1)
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
