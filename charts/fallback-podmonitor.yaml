# Scrapes the fallback of every vcluster on a host. Each needs adminPort: 8089 in its plugin's config.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: pod-status-syncer-fallback
spec:
  namespaceSelector:
    any: true
  selector:
    matchLabels:
      app: vcluster
    matchExpressions:
      # Tenant pods keep their labels.
      - {key: vcluster.loft.sh/managed-by, operator: DoesNotExist}
  podMetricsEndpoints:
    # vcluster's pod does not declare the port. The plugin's init container yields one target for each pod.
    - filterRunning: true
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: pod-status-syncer}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "([0-9.]+)", targetLabel: __address__, replacement: "$1:8089"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[$1]:8089"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_release], targetLabel: vcluster}
        - {action: replace, sourceLabels: [__meta_kubernetes_namespace], targetLabel: vcluster_namespace}
