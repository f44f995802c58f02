# Refuses an update that takes the plugin out of a vcluster, such as an upgrade from values that lack it.
# Apply it once for a host. The annotation pod-status-syncer.dev/removable on a vcluster's workload lets the plugin go.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: pod-status-syncer-keep-plugin
spec:
  matchConstraints:
    objectSelector:
      matchLabels:
        app: vcluster
    resourceRules:
      - apiGroups: [apps]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [statefulsets, deployments]
  variables:
    - name: had
      expression: oldObject.spec.template.spec.?initContainers.orValue([]).exists(c, c.name == 'pod-status-syncer')
    - name: keeps
      expression: object.spec.template.spec.?initContainers.orValue([]).exists(c, c.name == 'pod-status-syncer')
    - name: removable
      expression: >-
        'pod-status-syncer.dev/removable' in oldObject.metadata.?annotations.orValue({}) ||
        'pod-status-syncer.dev/removable' in object.metadata.?annotations.orValue({})
  validations:
    - expression: '!variables.had || variables.keeps || variables.removable'
      reason: Forbidden
      message: >-
        This would take the plugin pod-status-syncer out of the vcluster, and end the protection of the host's conditions.
        Run `helm rollback` now, since Helm has already changed vcluster's Role and config. Then add the output of
        `pod-status-syncer plugin values` to the values. To remove the plugin on purpose, first give this workload the
        annotation pod-status-syncer.dev/removable.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: pod-status-syncer-keep-plugin
spec:
  policyName: pod-status-syncer-keep-plugin
  validationActions: [Deny]
