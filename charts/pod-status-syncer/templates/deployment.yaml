{{- include "syncer.validate" . }}
{{- $selector := include "syncer.selectorLabels" . | fromYaml }}
{{- $isSingle := le (int .Values.replicaCount) 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "syncer.metadata" . | nindent 2 }}
  annotations:
    pod-status-syncer.dev/fallback: {{ include "syncer.fallback" . | quote }}
spec:
  replicas: {{ .Values.replicaCount }}
  strategy:
    {{- if .Values.updateStrategy }}
    {{- toYaml .Values.updateStrategy | nindent 4 }}
    {{- else if and $isSingle (include "syncer.fallback" . | fromJson).enabled (not .Values.soleWriter) }}
    {{- /* The fallback covers the gap. A rolling update that may stop the only replica counts as available with none. */}}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ ternary 1 0 .Values.leaderElect }}
      maxUnavailable: {{ ternary 0 1 (and .Values.leaderElect $isSingle) }}
    {{- end }}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "syncer.podLabels" (list . "daemon") | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "syncer.pod" . | nindent 6 }}
      affinity:
        {{- if .Values.affinity }}
        {{- toYaml .Values.affinity | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- toYaml $selector | nindent 20 }}
        {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints:
        {{- range . }}
        - {{- merge (deepCopy .) (dict "labelSelector" (dict "matchLabels" $selector)) | toYaml | nindent 10 }}
        {{- end }}
      {{- end }}
      containers:
        - name: daemon
          args: {{ prepend .Values.extraArgs "run" | toJson }}
          {{- include "syncer.container" . | nindent 10 }}
          ports:
            - name: admin
              containerPort: {{ .Values.adminPort }}
          livenessProbe:
            httpGet:
              path: /healthz
              port: admin
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: admin
            periodSeconds: 3
            timeoutSeconds: 3
