{{- if (.Values.podMonitor).enabled }}
{{- $port := int .Values.fallback.adminPort }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "syncer.monitoringMetadata" (list . (default dict .Values.podMonitor.labels)) | nindent 2 }}
spec:
  namespaceSelector:
    matchNames: [{{ include "syncer.home" . | quote }}]
  selector:
    matchLabels:
      app: vcluster
      release: {{ include "syncer.vcluster" . | quote }}
  podMetricsEndpoints:
    # vcluster's pod does not declare the port. The plugin's init container yields one target for each pod.
    - interval: {{ default "30s" .Values.podMonitor.interval }}
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: pod-status-syncer}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "([0-9.]+)", targetLabel: __address__, replacement: "$1:{{ $port }}"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_ip], regex: "(.*:.*)", targetLabel: __address__, replacement: "[$1]:{{ $port }}"}
        - {action: replace, targetLabel: vcluster, replacement: {{ include "syncer.vcluster" . | quote }}}
        - {action: replace, targetLabel: vcluster_namespace, replacement: {{ include "syncer.home" . | quote }}}
{{- end }}
