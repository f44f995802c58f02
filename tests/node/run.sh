#!/bin/bash
# Usage: tests/node/run.sh [--image-only]
# The image and the chart on a real kubelet. Needs root; docs/contributing/testing.md lists the programs.
set -euo pipefail
cd "$(dirname "$0")/../.."
if [ -z "${LAB_ISOLATED:-}" ]; then
  cargo fetch --locked
  exec tests/isolated.sh tests/node/run.sh "$@"
fi

# shellcheck source=tests/node/clusters.sh
. tests/node/clusters.sh
# shellcheck source=tests/node/image.sh
. tests/node/image.sh

virtual() { kubectl --kubeconfig "$LAB/virtual.kubeconfig" "$@"; }
set_gate() { # STATUS
  virtual patch pod web --subresource status \
    -p "{\"status\": {\"conditions\": [{\"type\": \"example.com/gate\", \"status\": \"$1\"}]}}"
}
report() {
  kubectl get pods,events
  kubectl logs -l release=demo-syncer --prefix --tail 30
  tail -n 5 "$LAB/kubelet.log" "$LAB/containerd.log"
}

step "Building the image from the Dockerfile"
build_syncer_image
[ "${1:-}" != --image-only ] || exit 0
build_sleep_image

step "Starting two API servers and a node"
# No kube-proxy runs, so the servers listen on the Service addresses themselves.
start_network "$NODE_IP" "$HOST_IP" "$VIRTUAL_IP"
start_host "$HOST_IP" deployment,replicaset,garbagecollector,serviceaccount,root-ca-cert-publisher,nodelifecycle \
  --endpoint-reconciler-type none
start_api_server virtual "$VIRTUAL_IP" "IP:$VIRTUAL_IP,DNS:demo.team,DNS:localhost" --endpoint-reconciler-type none \
  --disable-admission-plugins ServiceAccount
write_kubeconfig virtual virtual "https://$VIRTUAL_IP" default
# As vcluster exports it: with an address that is of no use from another pod.
write_kubeconfig vc-demo virtual https://localhost:8443 default
within 90 virtual get --raw /readyz
trap '[ $? = 0 ] || report' EXIT
start_node native
kubectl label namespace team pod-security.kubernetes.io/enforce=restricted
kubectl create secret generic vc-demo --from-file config="$LAB/vc-demo.kubeconfig"

step "Installing the chart: without the hand-over it observes"
helm install s charts/pod-status-syncer -n team --set vcluster.name=demo --wait --timeout 2m
logs_say() { kubectl logs -l release=demo-syncer --tail -1 | grep -F "$1"; }
within 30 logs_say 'mode="observing"'
mapfile -t daemons < <(pgrep -f '^/pod-status-syncer run')
[ "${#daemons[@]}" = 1 ] || fail "one replica should run"
for pid in "${daemons[@]}"; do
  [ "$(stat -c %u "/proc/$pid")" = 65532 ] || fail "the daemon should run as 65532"
  grep -q '^[^ ]* / [^ ]* ro' "/proc/$pid/mounts" || fail "its root should be read-only"
done

step "Upgrading it: there is no vcluster here, so it is the sole writer"
helm upgrade s charts/pod-status-syncer -n team --reuse-values --wait --timeout 2m \
  --set soleWriter=true,controlPlane.skipLease=true

step "A gate on the virtual pod makes the kubelet set Ready, which comes up"
spec='{"readinessGates": [{"conditionType": "example.com/gate"}], "terminationGracePeriodSeconds": 0,
  "securityContext": {"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}},
  "containers": [{"name": "app", "image": "localhost/sleep:1",
    "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}}]}'
pod() { echo "{\"apiVersion\": \"v1\", \"kind\": \"Pod\", \"metadata\": $1, \"spec\": $spec}"; }
uid=$(pod '{"name": "web"}' | virtual create -f - -o jsonpath='{.metadata.uid}')
pod "{\"name\": \"web-x-default-x-demo\", \"labels\": {\"vcluster.loft.sh/managed-by\": \"demo\"}, \"annotations\": {
  \"vcluster.loft.sh/object-namespace\": \"default\", \"vcluster.loft.sh/object-name\": \"web\",
  \"vcluster.loft.sh/object-uid\": \"$uid\"}}" | kubectl create -f -
virtual wait pod/web --for=condition=ContainersReady --timeout 60s
virtual wait pod/web --for=condition=Ready=false --timeout 1s
set_gate True
virtual wait pod/web --for=condition=Ready --timeout 60s
set_gate False
virtual wait pod/web --for=condition=Ready=false --timeout 60s

step "The daemon's container is killed, and its successor takes the Lease"
holder() { kubectl get lease pod-status-syncer-demo -o jsonpath='{.spec.holderIdentity}'; }
leader=$(holder)
pkill -KILL -f '^/pod-status-syncer run'
set_gate True
kubectl wait pod/web-x-default-x-demo --for=condition=example.com/gate --timeout 60s
[ "$(holder)" != "$leader" ] || fail "another process should hold the Lease"
set_gate False
virtual wait pod/web --for=condition=Ready=false --timeout 60s
within 30 kubectl wait pod -l app.kubernetes.io/component=daemon --for=condition=Ready

step "Other commands work in the daemon's container, and helm test waits for the control plane"
kubectl exec deploy/s-pod-status-syncer -- /pod-status-syncer status default/web | grep -F 'gate is False'
! helm test s -n team --timeout 1m >/dev/null 2>&1 || fail "helm test should fail without a control plane"
labels='{"app": "vcluster", "release": "demo"}'
# In place of vcluster, this pod passes its port on to the virtual API server.
spec=${spec/'"name": "app",'/'"name": "app", "command": ["busybox", "nc", "-ll", "-p", "8443", "-e", "busybox", "nc", "'$VIRTUAL_IP'", "443"],'}
spec=${spec/'"readinessGates": [{"conditionType": "example.com/gate"}],'/}
echo "{\"apiVersion\": \"apps/v1\", \"kind\": \"Deployment\", \"metadata\": {\"name\": \"demo\", \"labels\": $labels}, \"spec\": {
  \"selector\": {\"matchLabels\": $labels}, \"template\": {\"metadata\": {\"labels\": $labels}, \"spec\": $spec}}}" |
  kubectl create -f -
helm test s -n team --timeout 2m

step "From outside, the host's kubeconfig is enough: with no Service, the way in is a port-forward"
syncer=target/image/$(rustc --print host-tuple)/release/pod-status-syncer
kubectl wait deploy/demo --for=condition=Available --timeout 60s
"$syncer" status -n team default/web | grep -F 'gate is False'
"$syncer" wait -n team --skip-control-plane-lease
"$syncer" list -A | grep -E '^team +demo +none +not-adopted'
kubectl create role reader --verb get,list --resource pods,secrets,deployments,statefulsets,leases
kubectl create rolebinding reader --role reader --user reader
sed 's/^    token: admin/&\n    as: reader/' "$KUBECONFIG" >"$LAB/reader.kubeconfig"
{ "$syncer" status -n team --kubeconfig "$LAB/reader.kubeconfig" 2>&1 || true; } | grep -F 'pods/portforward'

step "Uninstalling it"
helm uninstall s -n team --wait
no_daemon() { ! pgrep -f '^/pod-status-syncer run'; }
within 60 no_daemon
[ -z "$(kubectl get deployments,roles,rolebindings,serviceaccounts -l release=demo-syncer -o name)" ] ||
  fail "objects are left"
echo "The image and the chart work on a real kubelet."
