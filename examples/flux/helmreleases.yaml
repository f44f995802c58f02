# A vcluster and pod-status-syncer, as two HelmReleases in the namespace team.
apiVersion: source.toolkit.fluxcd.io/v1
kind: HelmRepository
metadata:
  name: loft
  namespace: team
spec:
  interval: 1h
  url: https://charts.loft.sh
---
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: pod-status-syncer
  namespace: team
spec:
  interval: 1h
  # Your copy of this repository.
  url: https://git.example.com/platform/pod-status-syncer.git
  ref:
    tag: v0.4.0
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: demo
  namespace: team
spec:
  interval: 10m
  chart:
    spec:
      chart: vcluster
      version: 0.36.1
      sourceRef: {kind: HelmRepository, name: loft}
  values:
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
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: demo-pod-status-syncer
  namespace: team
spec:
  interval: 10m
  # The daemon starts only once vcluster has exported its kubeconfig.
  dependsOn:
    - name: demo
  chart:
    spec:
      chart: charts/pod-status-syncer
      sourceRef: {kind: GitRepository, name: pod-status-syncer}
  values:
    vcluster:
      name: demo
    image:
      repository: registry.example.com/pod-status-syncer
