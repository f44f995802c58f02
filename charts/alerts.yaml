# Alerts for every vcluster on a host. Apply them once, in a namespace that Prometheus takes rules from.
# They need the labels that the chart's ServiceMonitor and fallback-podmonitor.yaml add.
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
        # From kube-state-metrics, so it fires when there is nothing of ours left to scrape.
        # The owner keeps a tenant's pod from passing for vcluster's.
        - alert: PodStatusSyncerAbsent
          expr: >-
            count by (namespace) (
              kube_pod_init_container_info{container="pod-status-syncer"}
              and on (namespace, pod) kube_pod_status_ready{condition="true"} == 1
              and on (namespace, pod) kube_pod_owner{owner_kind=~"StatefulSet|ReplicaSet"})
            unless on (namespace) (time() - kube_lease_renew_time{lease=~"pod-status-syncer-.+"} < 90)
            unless on (namespace) (pod_status_syncer_mode{mode="writing"} == 1)
            unless on (namespace) label_replace(pod_status_syncer_state, "namespace", "$1", "vcluster_namespace", "(.*)")
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: The vcluster in {{ $labels.namespace }} has handed pod status over, and neither a daemon nor a fallback is there.
        - alert: PodStatusSyncerDaemonDown
          expr: >-
            max by (vcluster_namespace, vcluster) (
              pod_status_syncer_state{state="fallback"} and on (job, instance) pod_status_syncer_vcluster_info{role="daemon"}) == 1
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: The daemon of {{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} cannot lead. The fallback syncs pod status.
        # A daemon's Deployment exists, and none of its pods is scraped. Where the Lease is in the same namespace,
        # the alert also needs a fallback that leads.
        - alert: PodStatusSyncerDaemonAbsent
          expr: >-
            count by (namespace, deployment) (kube_deployment_spec_replicas{deployment=~".*pod-status-syncer.*"})
            unless on (namespace, deployment) label_replace(pod_status_syncer_state, "deployment", "$1", "job", "(.*)")
            unless on (namespace) (
              kube_lease_owner{lease=~"pod-status-syncer-.+"}
              unless on (namespace, lease) (
                kube_lease_owner{lease_holder=~".+_fallback_.+"} and on (namespace, lease) time() - kube_lease_renew_time < 90))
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
            summary: '{{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} has replicas with the plugin and without. Pod status may stand still.'
        - alert: PodStatusSyncerUnhealthy
          expr: >-
            max by (vcluster_namespace, vcluster, reason) (
              pod_status_syncer_ready_reason{reason!="InSync"} unless on (job, instance) pod_status_syncer_mode{mode="cold"} == 1) == 1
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
