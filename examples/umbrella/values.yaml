# The vcluster has the release's name, which is also the default of pod-status-syncer's vcluster.name.
pod-status-syncer:
  # Without the daemon, the fallback inside the plugin syncs pod status.
  enabled: true
  image:
    repository: registry.example.com/pod-status-syncer

vcluster:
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
