apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: podstatussyncs.pod-status-syncer.dev
spec:
  group: pod-status-syncer.dev
  names:
    kind: PodStatusSync
    plural: podstatussyncs
    shortNames:
    - pss
    singular: podstatussync
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.conditions[?(@.type=="Ready")].status
      name: Ready
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].reason
      name: Reason
      type: string
    - jsonPath: .status.summary.pairs
      name: Pairs
      type: integer
    - jsonPath: .status.summary.notReady
      name: Not-Ready
      type: integer
    - jsonPath: .status.summary.drifted
      name: Drifted
      type: integer
    - jsonPath: .status.summary.failing
      name: Failing
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.heartbeatTime
      name: Heartbeat
      type: date
    - jsonPath: .status.writer
      name: Writer
      type: string
    - jsonPath: .status.conditions[?(@.type=="Ready")].message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: The health of pod status sync between one virtual cluster and its host.
        properties:
          spec:
            default: {}
            description: How the daemon that reports here refreshes.
            properties:
              interval:
                description: Overrides --refresh-interval, such as 90s or 1m30s.
                nullable: true
                pattern: ^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$
                type: string
            type: object
          status:
            default:
              observedGeneration: -1
            description: Written by the daemon that leads.
            nullable: true
            properties:
              conditions:
                description: Ready, Reconciling and Stalled, as kstatus defines them.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              heartbeatTime:
                description: When the writer last confirmed it.
                format: date-time
                nullable: true
                type: string
              lastHandledReconcileAt:
                description: >-
                  The last value of the annotation pod-status-syncer.dev/requestedAt that was
                  acted on.
                nullable: true
                type: string
              observedGeneration:
                description: The generation that this status describes; -1 until a daemon has reported.
                format: int64
                nullable: true
                type: integer
              staleTime:
                description: From this time on it is stale, and says nothing of the present.
                format: date-time
                nullable: true
                type: string
              state:
                description: "Whether pod status flows: syncing, fallback, not-adopted, lost, rolling-out, scaled-to-zero or frozen."
                nullable: true
                type: string
              summary:
                description: The last refresh.
                nullable: true
                properties:
                  controlPlanePods:
                    description: >-
                      vcluster's own pods, once its plugin has answered. At 0, a replica without the
                      plugin would go unnoticed.
                    format: int64
                    nullable: true
                    type: integer
                  drifted:
                    default: 0
                    description: Pairs that need a write.
                    format: int64
                    type: integer
                  driftedPods:
                    default: []
                    description: The first ten drifted pods, by name.
                    items:
                      properties:
                        fields:
                          description: The status fields and conditions that differ, twenty at most.
                          items:
                            type: string
                          type: array
                        pod:
                          description: NAMESPACE/NAME in the virtual cluster.
                          type: string
                      required:
                      - fields
                      - pod
                      type: object
                    type: array
                  driftedTruncated:
                    default: false
                    description: Whether driftedPods was cut short.
                    type: boolean
                  duplicatedOnHost:
                    default: 0
                    description: Virtual pods that more than one host pod claims.
                    format: int64
                    type: integer
                  failing:
                    default: 0
                    description: Pairs whose last sync failed.
                    format: int64
                    type: integer
                  finished:
                    default: 0
                    description: Pairs that succeeded or failed.
                    format: int64
                    type: integer
                  heldByHostGate:
                    default: 0
                    description: Of those, pairs that only the host's readiness gates have held for 5 minutes.
                    format: int64
                    type: integer
                  heldByTenantGate:
                    default: 0
                    description: >-
                      Of those, pairs whose containers have been ready for 5 minutes, and that a
                      tenant's readiness gate holds.
                    format: int64
                    type: integer
                  missingOnHost:
                    default: 0
                    description: Virtual pods without a host pod.
                    format: int64
                    type: integer
                  missingPods:
                    default: []
                    description: The first ten of them, as NAMESPACE/NAME.
                    items:
                      type: string
                    type: array
                  notReady:
                    default: 0
                    description: Unfinished pairs that are not.
                    format: int64
                    type: integer
                  notReadyPods:
                    default: []
                    description: The first ten pods that are not Ready, by name.
                    items:
                      properties:
                        pod:
                          description: NAMESPACE/NAME in the virtual cluster.
                          type: string
                        reason:
                          type: string
                      required:
                      - pod
                      - reason
                      type: object
                    type: array
                  notReadyTruncated:
                    default: false
                    description: Whether notReadyPods was cut short.
                    type: boolean
                  orphanedOnHost:
                    default: 0
                    description: Host pods without a virtual pod.
                    format: int64
                    type: integer
                  orphanedPods:
                    default: []
                    description: The first ten of them, as NAMESPACE/NAME on the host.
                    items:
                      type: string
                    type: array
                  pairs:
                    default: 0
                    description: "Virtual pods that have a host pod: ready + notReady + finished."
                    format: int64
                    type: integer
                  ready:
                    default: 0
                    description: Pairs that are Ready on both sides.
                    format: int64
                    type: integer
                  skipped:
                    default: 0
                    description: Pods that are not synced because one half is too large or cannot be decoded.
                    format: int64
                    type: integer
                  skippedPods:
                    default: []
                    description: The first ten of them, as NAMESPACE/NAME.
                    items:
                      type: string
                    type: array
                  unscheduled:
                    default: 0
                    description: >-
                      Virtual pods that wait for the virtual cluster's scheduler, and so have no host
                      pod yet.
                    format: int64
                    type: integer
                  unscheduledPods:
                    default: []
                    description: The first ten of them, by name.
                    items:
                      properties:
                        pod:
                          description: NAMESPACE/NAME in the virtual cluster.
                          type: string
                        reason:
                          type: string
                      required:
                      - pod
                      - reason
                      type: object
                    type: array
                type: object
              writer:
                description: "Who wrote this: daemon/POD."
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: PodStatusSync
        type: object
    served: true
    storage: true
    subresources:
      status: {}
