# A vcluster and pod-status-syncer, as one Application.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: demo
  namespace: argocd
spec:
  project: default
  destination:
    server: https://kubernetes.default.svc
    namespace: team
  syncPolicy:
    automated: {prune: true}
    syncOptions: [CreateNamespace=true]
  sources:
    - repoURL: https://charts.loft.sh
      chart: vcluster
      targetRevision: 0.36.1
      helm:
        releaseName: demo
        valuesObject:
          # The output of: pod-status-syncer plugin values --image registry.example.com/pod-status-syncer:0.4.0
          # For a vcluster that exists, add -n team: the values are then fitted to its host, and tried there.
          plugins:
            pod-status-syncer:
              image: registry.example.com/pod-status-syncer:0.4.0
              imagePullPolicy: IfNotPresent
              command: [/pod-status-syncer]
              args: [plugin, install, /plugins/pod-status-syncer, --fallback]
              resources:
                requests: {cpu: 40m, memory: 64Mi}
                limits: {cpu: 100m, memory: 256Mi}
              securityContext:
                runAsNonRoot: true
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
                seccompProfile: {type: RuntimeDefault}
              config:
                hostConditions: []
                reservedConditions: []
              rbac:
                role:
                  extraRules:
                    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, update]}
                    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
    # Your copy of this repository.
    - repoURL: https://git.example.com/platform/pod-status-syncer.git
      targetRevision: v0.4.0
      path: charts/pod-status-syncer
      helm:
        releaseName: demo
        valuesObject:
          vcluster:
            name: demo
          image:
            repository: registry.example.com/pod-status-syncer
