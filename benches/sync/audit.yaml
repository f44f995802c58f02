# One line for each request that vcluster's pod or a daemon sends to the host, but for status writes.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [ResponseStarted, ResponseComplete]
rules:
  - level: None
    resources: [{group: "", resources: [pods/status]}]
  - level: Metadata
    users: [syncer, "system:serviceaccount:team:vc-demo"]
