# README.md describes every value.

global:
  # Takes the place of the registry in image.repository.
  imageRegistry: ""

vcluster:
  # The vcluster's Helm release. By default this release's name, in a parent chart or in another namespace.
  name: ""
  # By default this release's. In another one, the daemon is outside the tenant's quota.
  namespace: ""
  # By default https://<name>.<namespace>:443. The name with .svc is not in vcluster's certificate.
  server: ""
  tlsServerName: ""
  kubeconfig:
    # By default vc-<name>, which holds admin credentials. docs/reference/support.md shows how to use fewer rights.
    secretName: ""
    key: config
    context: ""

image:
  # Build the image and push it to your own registry; see docs/install.md.
  repository: pod-status-syncer
  # By default the chart's appVersion. A digest wins over the tag.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicaCount: 1
# Beside the plugin, daemons always use the Lease. With soleWriter, they do so only if this is on.
leaderElect: true
# By default a replica stops first, so that an upgrade needs no room in a quota; but not if it is the only writer.
updateStrategy: {}

# `pod-status-syncer plugin values -n NAMESPACE` takes these into vcluster's values.
fallback:
  # The plugin writes any status that no daemon has written within 2 s.
  enabled: true

# The daemon's flags; see docs/reference/commands.md.
# Host conditions that tenants may see.
hostConditions: []
# Types that tenants can neither see nor set, even before a host controller has written them.
reservedConditions: []
# Types that tenants may set even over a host controller's value.
tenantConditions: []
# Needs no rights on pods/status on the host. Tenants' readiness gates then never pass.
upwardOnly: false
soleWriter: false
dryRun: false
waitForControlPlane: false
refreshInterval: 1m
workers: 16
hostQps: 100
hostBurst: 1000
logLevel: info
logFormat: text
adminPort: 8080
extraArgs: []
extraEnv: []

# More host namespaces with this vcluster's pods. Each gets a Role and a RoleBinding.
extraHostNamespaces: []
# Every host namespace, with a ClusterRole.
allHostNamespaces: false

# For a control plane that is not labelled, named or leased as vcluster's chart does it.
controlPlane:
  workload: ""
  selector: ""
  lease: ""
  skipLease: false

# Reports to a PodStatusSync. Its CRD needs cluster rights and is installed apart.
statusResource:
  enabled: false
  # Off, if something else creates the object.
  create: true
  # By default the Deployment's name.
  name: ""

rbac:
  create: true
  # Whether to grant get on resource claims. auto does so where the host serves them.
  resourceClaims: auto
serviceAccount:
  create: true
  name: ""
  annotations: {}

# The limit holds 25,000 pods, at 20 MiB and 4 KiB a pod. 150,000 want 640Mi. See docs/sizing.md.
resources:
  requests:
    cpu: 20m
    memory: 32Mi
  limits:
    # A quota on CPU limits admits no pod without one.
    cpu: 500m
    memory: 128Mi

podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

nameOverride: ""
fullnameOverride: ""
commonLabels: {}
podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
# By default the replicas prefer different nodes.
affinity: {}
topologySpreadConstraints: []
hostAliases: []
extraVolumes: []
extraVolumeMounts: []

podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

networkPolicy:
  enabled: false
  # Peers that may reach /metrics. Tenant pods share this namespace, so the default is none.
  metricsFrom: []
  # Peers for the host's API server. The default is any address, on the ports below.
  hostApiTo: []
  hostApiPorts: [443, 6443]
  extraEgress: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap for Grafana's sidecar.
dashboard:
  enabled: false
  labels:
    grafana_dashboard: "1"

test:
  # How long `helm test` waits for the control plane, and for something to write pod status.
  timeout: 90s
