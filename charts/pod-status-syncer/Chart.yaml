apiVersion: v2
name: pod-status-syncer
description: Keeps pod status true between a vcluster and its host
type: application
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.30.0-0"
keywords: [vcluster, readiness-gates]
annotations:
  artifacthub.io/license: Apache-2.0
