# Alerts for every vcluster on a host. Apply them once, in a namespace that Prometheus takes rules from.
# The daemons' series need the labels that the chart's ServiceMonitor adds. Series named kube_ are kube-state-metrics'.
#
# The chart's PrometheusRule is this file, narrowed to one release: it replaces each matcher that ends in !="", and the
# matcher on the Deployment's name. So keep their spelling.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: pod-status-syncer
spec:
  groups:
    - name: pod-status-syncer
      rules:
        # 1 for each vcluster whose pods run without the plugin, and 0 for each with it.
        - record: vcluster:pod_status_syncer_plugin:missing
          expr: >-
            min by (vcluster_namespace, vcluster) (label_replace(label_replace(
              kube_pod_init_container_info{container="pod-status-syncer", pod!=""} * 0
              or kube_pod_container_info{container="syncer", pod!=""},
              "vcluster", "$1", "pod", "(.+?)-([0-9]+|[a-z0-9]{5,10}-[a-z0-9]{5})"),
              "vcluster_namespace", "$1", "namespace", "(.*)"))
        # Without a daemon it goes by the Lease. Only the plugin makes one that was never renewed.
        - alert: PodStatusSyncerLost
          expr: >-
            max by (vcluster_namespace, vcluster) (pod_status_syncer_state{vcluster!="", state="lost"}) == 1
            or (
              vcluster:pod_status_syncer_plugin:missing{vcluster!=""} == 1
              and on (vcluster_namespace, vcluster) label_replace(label_replace(
                kube_lease_owner{lease=~"pod-status-syncer-.+"},
                "vcluster", "$1", "lease", "pod-status-syncer-(.+)"), "vcluster_namespace", "$1", "namespace", "(.*)")
              unless on (vcluster_namespace, vcluster) (
                min_over_time(vcluster:pod_status_syncer_plugin:missing{vcluster!=""}[7d]) == 1
                and on (vcluster_namespace, vcluster) label_replace(label_replace(
                  kube_lease_renew_time{lease=~"pod-status-syncer-.+"},
                  "vcluster", "$1", "lease", "pod-status-syncer-(.+)"), "vcluster_namespace", "$1", "namespace", "(.*)"))
              unless on (vcluster_namespace, vcluster) pod_status_syncer_state{vcluster!="", state="not-adopted"} == 1
            )
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: '{{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} has lost the plugin. No rule holds, and tenants can overwrite the conditions of the host.'
        - alert: PodStatusSyncerNotWriting
          expr: >-
            max by (vcluster_namespace, vcluster) (pod_status_syncer_state{vcluster!="", state="frozen"}) == 1
            unless max by (vcluster_namespace, vcluster) (pod_status_syncer_state{vcluster!="", state!~"frozen|standby"}) == 1
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: Nothing writes pod status for {{ $labels.vcluster_namespace }}/{{ $labels.vcluster }}, so it stands still.
        # For a whole host, kube-state-metrics must show the chart's fallback.enabled, which takes
        # --metric-annotations-allowlist=deployments=[pod-status-syncer.dev/fallback]
        - alert: PodStatusSyncerAbsent
          expr: >-
            count by (namespace, deployment) (kube_deployment_status_replicas_available{deployment!=""} == 0)
            and on (namespace, deployment) kube_deployment_annotations{annotation_pod_status_syncer_dev_fallback=~'.*"enabled":false.*'}
            unless on (namespace, deployment) label_replace(pod_status_syncer_state{vcluster!=""}, "deployment", "$1", "job", "(.*)")
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: No daemon of {{ $labels.namespace }}/{{ $labels.deployment }} runs, and there is no fallback. Pod status stands still, if it is handed over.
        - alert: PodStatusSyncerDaemonDown
          expr: max by (vcluster_namespace, vcluster) (pod_status_syncer_state{vcluster!="", state="fallback"}) == 1
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: The daemon of {{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} cannot write. The fallback syncs pod status.
        - alert: PodStatusSyncerDaemonAbsent
          expr: >-
            count by (namespace, deployment) (kube_deployment_status_replicas_available{deployment=~".*pod-status-syncer.*"} == 0)
            unless on (namespace, deployment) label_replace(pod_status_syncer_state{vcluster!=""}, "deployment", "$1", "job", "(.*)")
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: No daemon of {{ $labels.namespace }}/{{ $labels.deployment }} runs. The fallback syncs pod status, if it is on.
        - alert: PodStatusSyncerRolloutStuck
          expr: max by (vcluster_namespace, vcluster) (pod_status_syncer_state{vcluster!="", state="rolling-out"}) == 1
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: '{{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} has replicas with the plugin and without. No rule is sure to hold.'
        - alert: PodStatusSyncerUnhealthy
          expr: >-
            max by (vcluster_namespace, vcluster, reason) (pod_status_syncer_ready_reason{vcluster!="", reason!="InSync"}) == 1
            unless on (vcluster_namespace, vcluster)
            pod_status_syncer_state{vcluster!="", state=~"not-adopted|lost|rolling-out|scaled-to-zero"} == 1
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: 'Pod status sync for {{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} is unhealthy: {{ $labels.reason }}.'
        - alert: PodStatusSyncerSlow
          expr: >-
            histogram_quantile(0.99, sum by (vcluster_namespace, vcluster, direction, le)
            (rate(pod_status_syncer_sync_lag_seconds_bucket{vcluster!=""}[5m]))) > 5
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: Changes in {{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} take over 5s to go {{ $labels.direction }}.
        - alert: PodStatusSyncerPodsHeldByHost
          expr: >-
            max by (vcluster_namespace, vcluster) (pod_status_syncer_pods{vcluster!="", state="held_by_host_gate"}) > 0
            unless on (vcluster_namespace, vcluster) pod_status_syncer_state{vcluster!="", state="scaled-to-zero"} == 1
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: A readiness gate of the host keeps pods of {{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} from being Ready. See to its controller.
        - alert: PodStatusSyncerPodsHeldByTenant
          expr: >-
            max by (vcluster_namespace, vcluster) (pod_status_syncer_pods{vcluster!="", state="held_by_tenant_gate"}) > 0
            unless on (vcluster_namespace, vcluster) pod_status_syncer_state{vcluster!="", state="scaled-to-zero"} == 1
          for: 25m
          labels:
            severity: info
          annotations:
            summary: A tenant's own readiness gate keeps pods of {{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} from being Ready.
        - alert: PodStatusSyncerConditionsRefused
          expr: sum by (vcluster_namespace, vcluster) (increase(pod_status_syncer_conditions_refused_total{vcluster!=""}[30m])) > 0
          labels:
            severity: info
          annotations:
            summary: A tenant of {{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} has set a condition of the host. The log's condition_refused lines name the pods.
        - alert: PodStatusSyncerPodsUnpaired
          expr: >-
            max by (vcluster_namespace, vcluster, state) (pod_status_syncer_pods{vcluster!="", state=~".*_on_host"}) > 0
            unless on (vcluster_namespace, vcluster) pod_status_syncer_state{vcluster!="", state="scaled-to-zero"} == 1
          for: 30m
          labels:
            severity: info
          annotations:
            summary: '{{ $labels.vcluster_namespace }}/{{ $labels.vcluster }} has pods that are {{ $labels.state }}.'
