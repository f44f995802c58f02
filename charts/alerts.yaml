# Alerts for every vcluster on a host. Apply them once, in a namespace that Prometheus takes rules from.
# They need the labels that the chart's ServiceMonitor adds. The plugin has no metrics, and kube-state-metrics does not
# show whether it has the fallback, so no alert covers a vcluster that has no release of the chart.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: pod-status-syncer
spec:
  groups:
    - name: pod-status-syncer
      rules:
        - alert: PodStatusSyncerNotWriting
          expr: >-
            max by (vcluster_namespace, vcluster) (pod_status_syncer_state{state="frozen"}) == 1
            unless max by (vcluster_namespace, vcluster) (pod_status_syncer_state{state!~"frozen|standby"}) == 1
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: Nothing writes pod status for {{ $labels.vcluster_namespace }}/{{ $labels.vcluster }}, so it stands still.
        # Goes by the chart's fallback.enabled. It fires only if kube-state-metrics shows that, which takes
        # --metric-annotations-allowlist=deployments=[pod-status-syncer.dev/fallback]
        - alert: PodStatusSyncerAbsent
          expr: >-
            count by (namespace, deployment) (kube_deployment_status_replicas_available == 0)
            and on (namespace, deployment) kube_deployment_annotations{annotation_pod_status_syncer_dev_fallback=~'.*"enabled":false.*'}
            unless on (namespace, deployment) label_replace(pod_status_syncer_state, "deployment", "$1", "job", "(.*)")
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: No daemon of {{ $labels.namespace }}/{{ $labels.deployment }} runs, and the fallback is off. Pod status stands still, if it is handed over.
        - alert: PodStatusSyncerDaemonDown
          expr: max by (vcluster_namespace, vcluster) (pod_status_syncer_state{state="fallback"}) == 1
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: The daemon of {{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} cannot write. The fallback syncs pod status.
        # From kube-state-metrics, so it fires when there is no daemon left to scrape.
        - alert: PodStatusSyncerDaemonAbsent
          expr: >-
            count by (namespace, deployment) (kube_deployment_status_replicas_available{deployment=~".*pod-status-syncer.*"} == 0)
            unless on (namespace, deployment) label_replace(pod_status_syncer_state, "deployment", "$1", "job", "(.*)")
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: No daemon of {{ $labels.namespace }}/{{ $labels.deployment }} runs. The fallback syncs pod status, if it is on.
        - alert: PodStatusSyncerRolloutStuck
          expr: max by (vcluster_namespace, vcluster) (pod_status_syncer_state{state="rolling-out"}) == 1
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: '{{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} has replicas with the plugin and without. No rule is sure to hold.'
        - alert: PodStatusSyncerUnhealthy
          expr: >-
            max by (vcluster_namespace, vcluster, reason) (pod_status_syncer_ready_reason{reason!="InSync"}) == 1
            unless on (vcluster_namespace, vcluster) (pod_status_syncer_state{state=~"not-adopted|rolling-out|scaled-to-zero"} == 1)
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: 'Pod status sync for {{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} is unhealthy: {{ $labels.reason }}.'
        - alert: PodStatusSyncerSlow
          expr: >-
            histogram_quantile(0.99, sum by (vcluster_namespace, vcluster, direction, le)
            (rate(pod_status_syncer_sync_lag_seconds_bucket[5m]))) > 5
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: Changes in {{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} take over 5s to go {{ $labels.direction }}.
        - alert: PodStatusSyncerPodsUnpaired
          expr: max by (vcluster_namespace, vcluster, state) (pod_status_syncer_pods{state=~".*_on_host"}) > 0
          for: 30m
          labels:
            severity: info
          annotations:
            summary: '{{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} has pods that are {{ $labels.state }}.'
