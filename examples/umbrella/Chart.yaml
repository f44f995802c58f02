apiVersion: v2
name: team-vcluster
description: A vcluster with pod-status-syncer, as one release
version: 1.0.0
dependencies:
  - name: vcluster
    version: 0.36.1
    repository: https://charts.loft.sh
  - name: pod-status-syncer
    version: 0.4.0
    repository: file://../../charts/pod-status-syncer
    condition: pod-status-syncer.enabled
