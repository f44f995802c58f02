{{- if .Values.serviceMonitor.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "syncer.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  # A replica that cannot reach a cluster is the one whose metrics matter.
  publishNotReadyAddresses: true
  selector:
    {{- include "syncer.selectorLabels" . | nindent 4 }}
  ports:
    - name: admin
      port: {{ .Values.adminPort }}
      targetPort: admin
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "syncer.monitoringMetadata" (list . .Values.serviceMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "syncer.releaseLabels" . | nindent 6 }}
  endpoints:
    - port: admin
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        - {action: replace, targetLabel: vcluster, replacement: {{ include "syncer.vcluster" . | quote }}}
        - {action: replace, targetLabel: vcluster_namespace, replacement: {{ include "syncer.home" . | quote }}}
{{- end }}
