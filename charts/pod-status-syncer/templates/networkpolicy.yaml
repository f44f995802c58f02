{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "syncer.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "syncer.releaseLabels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- with .Values.networkPolicy.metricsFrom }}
  ingress:
    - from:
        {{- toYaml . | nindent 8 }}
      ports:
        - port: admin
  {{- end }}
  egress:
    - ports:
        - {port: 53, protocol: UDP}
        - {port: 53, protocol: TCP}
        # Policies see the DNS pods' own port, which is this one on OpenShift.
        - {port: 5353, protocol: UDP}
        - {port: 5353, protocol: TCP}
    - to:
        - podSelector:
            matchLabels:
              app: vcluster
              release: {{ include "syncer.vcluster" . | quote }}
          {{- if include "syncer.apart" . }}
          namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ include "syncer.home" . | quote }}
          {{- end }}
      ports:
        - port: 8443
    - ports:
        {{- range .Values.networkPolicy.hostApiPorts }}
        - port: {{ . }}
        {{- end }}
      {{- with .Values.networkPolicy.hostApiTo }}
      to:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- with .Values.networkPolicy.extraEgress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
