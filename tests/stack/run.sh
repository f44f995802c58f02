#!/bin/bash
# Usage: VCLUSTER_BIN=FILE VCLUSTER_CHART=DIR [LAST_RELEASE_BIN=FILE LAST_RELEASE_CHART=DIR] tests/stack/run.sh [TEST-FILTER]
# Brings up a whole one-node cluster, and runs tests/clusters/whole_stack on it. See docs/contributing/testing.md.
# HOST_CALLS_ITSELF=v1.35.0 makes the host report that version, which the filter `resizes` needs.
# With neither that nor a filter, `resizes` gets a second cluster. FAULT_MINUTES, FAULT_SEED and FAULT_DAEMONS are for `fault_run`.
set -euo pipefail
VCLUSTER_BIN=$(realpath -e "${VCLUSTER_BIN:?name a vcluster server binary}")
VCLUSTER_CHART=$(realpath -e "${VCLUSTER_CHART:?name its chart}")
LAST_RELEASE_BIN=${LAST_RELEASE_BIN:+$(realpath -e "$LAST_RELEASE_BIN")}
LAST_RELEASE_CHART=${LAST_RELEASE_CHART:+$(realpath -e "$LAST_RELEASE_CHART")}
cd "$(dirname "$0")/../.."
if [ -z "${LAB_ISOLATED:-}" ]; then
  STACK_TESTS=$(cargo test --locked --test clusters --no-run --message-format json-render-diagnostics |
    sed -n 's|.*"executable":"\([^"]*/deps/clusters-[^"]*\)".*|\1|p')
  export STACK_TESTS
  if [ -n "${1:-}${HOST_CALLS_ITSELF:-}" ]; then
    exec tests/isolated.sh tests/stack/run.sh "whole_stack::${1:-}"
  fi
  status=0
  tests/isolated.sh tests/stack/run.sh whole_stack:: --skip whole_stack::resizes || status=$?
  HOST_CALLS_ITSELF=v1.35.0 tests/isolated.sh tests/stack/run.sh whole_stack::resizes || status=$?
  exit "$status"
fi

# shellcheck source=tests/node/clusters.sh
. tests/node/clusters.sh
# shellcheck source=tests/node/image.sh
. tests/node/image.sh

add_libraries() { # NAME PROGRAM...
  local library
  for library in $({ ldd "${@:2}" 2>/dev/null || true; } | grep -o '/[^ ]*\.so[^ ]*' | grep '^/\(usr/\)\?lib' | sort -u); do
    install -D "$library" "$LAB/$1/root$library"
  done
}
pack_syncer() { # NAME PROGRAM IMAGE
  install -D "$2" "$LAB/$1/root/pod-status-syncer"
  add_libraries "$1" "$2"
  pack_image "$1" "$3" 'ENV PATH=/' 'USER 65532:65532' 'ENTRYPOINT ["/pod-status-syncer"]'
}
# vcluster and its chart choose by the version that the host reports. A copy of the server gets another
# version string, and still behaves as the release that it is.
rename_api_server() { # VERSION
  local real
  real=$(kube-apiserver --version | cut -d' ' -f2)
  [[ $1 =~ ^v[0-9.]+$ && ${#1} = "${#real}" ]] || fail "HOST_CALLS_ITSELF must be a version as long as $real"
  LC_ALL=C sed "s/${real//./\\.}/$1/g" "$(command -v kube-apiserver)" | install /dev/stdin "$LAB/kube-apiserver"
  real=${real#v}
  API_SERVER=("$LAB/kube-apiserver" --emulated-version "${real%.*}")
}
report() {
  local namespace
  kubectl get pods,leases --all-namespaces
  kubectl get nodes
  kubectl get events --all-namespaces --field-selector type=Warning | tail -n 30
  for namespace in $(kubectl get namespaces -o jsonpath='{.items[*].metadata.name}'); do
    kubectl logs -n "$namespace" -l release=demo-syncer --prefix --tail 20
    kubectl logs -n "$namespace" -l app=vcluster -c syncer --prefix --tail -1 | grep -E 'ERROR|plugin' | tail -n 30
  done 2>/dev/null || true
}

[[ $("$STACK_TESTS" --ignored --list "$@") = *": test"* ]] || fail "no test matches $1"

step "Packing the images"
syncer=${SYNCER_UNDER_TEST:-${CARGO_TARGET_DIR:-target}/debug/pod-status-syncer}
servers=("$(command -v kube-apiserver)" "$(command -v kube-controller-manager)" "$(command -v kube-scheduler)")
build_sleep_image
pack_syncer syncer "$syncer" "$SYNCER_IMAGE"
[ -z "$LAST_RELEASE_BIN" ] || pack_syncer last "$LAST_RELEASE_BIN" "${SYNCER_IMAGE%:*}:last"
add_shell kubernetes
install -D -t "$LAB/kubernetes/root/kubernetes" "${servers[@]}"
pack_image kubernetes localhost/kubernetes:v1.34.0
# The servers and the plugin run inside this one. bash brings the loader, which ldd does not list for the servers.
install -D "$VCLUSTER_BIN" "$LAB/vcluster/root/vcluster"
add_libraries vcluster "$syncer" ${LAST_RELEASE_BIN:+"$LAST_RELEASE_BIN"} "${servers[@]}" "$BASH"
pack_image vcluster localhost/vcluster:test 'ENTRYPOINT ["/vcluster", "start"]'

step "Starting the host cluster"
start_network "$NODE_IP"
[ -z "${HOST_CALLS_ITSELF:-}" ] || rename_api_server "$HOST_CALLS_ITSELF"
start_host "$NODE_IP" '*' --advertise-address "$NODE_IP"
trap '[ $? = 0 ] || report' EXIT
start_node overlayfs
# A second tag to edit pods to, and the name that vcluster makes of the first.
ctr -n k8s.io images tag localhost/sleep:1 localhost/sleep:2 localhost/library/sleep:1
# The names that the README's image and a mirrored one have.
ctr -n k8s.io images tag "$SYNCER_IMAGE" "registry.example.com/${SYNCER_IMAGE##*/}" localhost/mirror/pod-status-syncer:1
restartable proxy kube-proxy --kubeconfig "$KUBECONFIG" --hostname-override n1 --proxy-mode nftables \
  --oom-score-adj 0 --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0

step "Testing"
STACK_LAB=$LAB STACK_PKI=$LAB/host "$STACK_TESTS" --ignored --nocapture --test-threads 1 "$@"
