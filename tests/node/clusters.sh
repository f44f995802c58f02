# shellcheck shell=bash
# The parts of a host cluster with one real node, for tests/node/run.sh and tests/stack/run.sh.
# Sourced inside tests/isolated.sh, so none of these mounts or addresses exist outside.

for directory in /var/lib /var/log /run; do mount -t tmpfs tmpfs "$directory"; done
LAB=/run/lab
mkdir "$LAB"
export KUBECONFIG=$LAB/host.kubeconfig KUBECACHEDIR=$LAB/cache

# The last two are the addresses of the Services `kubernetes` and `demo`.
NODE_IP=192.0.2.1 HOST_IP=203.0.113.1 VIRTUAL_IP=203.0.113.2
API_SERVER=(kube-apiserver)

step() { printf '\n== %s\n' "$*"; }
fail() {
  echo "FAILED: $*" >&2
  exit 1
}

within() { # SECONDS COMMAND...
  local deadline=$((SECONDS + $1))
  until "${@:2}" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || fail "timed out: ${*:2}"
    sleep 0.5
  done
}

daemon() { # NAME COMMAND...
  "${@:2}" >"$LAB/$1.log" 2>&1 &
}

# A daemon that a test can take away: it creates $LAB/NAME.away, and kills the process in $LAB/NAME.pid.
# The pid file goes once that process has ended, and COMMAND starts again once NAME.away is removed.
restartable() { # NAME COMMAND...
  while true; do
    "${@:2}" &
    echo $! >"$LAB/$1.pid"
    wait $! || true
    [ -e "$LAB/$1.away" ] || break
    rm "$LAB/$1.pid"
    while [ -e "$LAB/$1.away" ]; do sleep 0.1; done
  done >"$LAB/$1.log" 2>&1 &
}

write_kubeconfig() { # FILE CLUSTER SERVER NAMESPACE
  local config=(kubectl config --kubeconfig "$LAB/$1.kubeconfig")
  "${config[@]}" set-cluster c --server "$3" --certificate-authority "$LAB/$2/ca.crt" --embed-certs
  "${config[@]}" set-credentials u --token admin
  "${config[@]}" set-context c --cluster c --user u --namespace "$4"
  "${config[@]}" use-context c
} >/dev/null

start_api_server() { # NAME IP NAMES FLAG...
  local pki=$LAB/$1 new=(openssl req -x509 -newkey rsa:2048 -nodes -days 1)
  mkdir "$pki"
  "${new[@]}" -subj /CN=ca -keyout "$pki/ca.key" -out "$pki/ca.crt" 2>/dev/null
  "${new[@]}" -subj /CN=api -keyout "$pki/tls.key" -out "$pki/tls.crt" -CA "$pki/ca.crt" -CAkey "$pki/ca.key" \
    -addext "subjectAltName=$3" -addext basicConstraints=CA:FALSE 2>/dev/null
  restartable "$1" "${API_SERVER[@]}" --etcd-servers http://127.0.0.1:2379 --etcd-prefix "/$1" \
    --bind-address "$2" --secure-port 443 \
    --tls-cert-file "$pki/tls.crt" --tls-private-key-file "$pki/tls.key" \
    --token-auth-file "$LAB/tokens" --authorization-mode RBAC --service-cluster-ip-range 203.0.113.0/24 \
    --service-account-key-file "$pki/tls.key" --service-account-signing-key-file "$pki/tls.key" \
    --service-account-issuer https://kubernetes.default.svc "${@:4}"
}

start_network() { # ADDRESS...
  local address
  ip link add node0 type bridge
  for address in "$@"; do ip address add "$address/32" dev node0; done
  ip link set node0 up
  ip route add default dev node0
  echo "nameserver $NODE_IP" >"$LAB/resolv.conf"
  daemon dns dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/#/ \
    --host-record="demo.team,$VIRTUAL_IP"
}

start_host() { # IP CONTROLLERS FLAG...
  echo 'admin,admin,1,system:masters' >"$LAB/tokens"
  daemon etcd etcd --data-dir "$LAB/etcd" --unsafe-no-fsync
  start_api_server host "$1" "IP:$1,IP:$HOST_IP" --kubelet-preferred-address-types InternalIP "${@:3}"
  write_kubeconfig host host "https://$1" team
  within 90 kubectl get --raw /readyz
  kubectl create namespace team
  restartable controllers kube-controller-manager --kubeconfig "$KUBECONFIG" --secure-port 0 --leader-elect=false \
    --root-ca-file "$LAB/host/ca.crt" --controllers "$2"
  restartable scheduler kube-scheduler --kubeconfig "$KUBECONFIG" --secure-port 0 --leader-elect=false
}

# The kubelet wants to set kernel options and make cgroups. It gets stand-ins, and read-only mounts.
shield_the_machine() {
  local option mount
  mount --bind -o ro /proc/sys /proc/sys
  mount --bind /proc/sys/net /proc/sys/net
  mount -o remount,bind,rw /proc/sys/net
  for option in vm/overcommit_memory:1 kernel/panic:10 kernel/panic_on_oops:1; do
    echo "${option#*:}" >"$LAB/${option#*/}"
    mount --bind "$LAB/${option#*/}" "/proc/sys/${option%:*}"
  done
  for mount in $(findmnt --raw --noheadings --output TARGET --submounts /sys/fs/cgroup); do
    mount -o remount,bind,ro "$mount"
  done
  mount --make-rshared /
}

# With every image that $LAB holds. Pods are routed, so that their replies pass through kube-proxy's rules.
start_node() { # SNAPSHOTTER
  local archive
  shield_the_machine
  mkdir "$LAB/cni"
  echo '{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": {"type": "host-local",
    "subnet": "198.51.100.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}' >"$LAB/cni/pods.conflist"
  # Told that it is rootless, runc carries on without cgroups.
  printf '%s\n' '#!/bin/sh' "exec $(command -v runc) --rootless=true \"\$@\"" >"$LAB/runc"
  chmod +x "$LAB/runc"
  cat >"$LAB/containerd.toml" <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
disable_apparmor = true
disable_cgroup = true
restrict_oom_score_adj = true
sandbox_image = "localhost/sleep:1"
cni.bin_dir = "${CNI_BIN:-/usr/lib/cni}"
cni.conf_dir = "$LAB/cni"
containerd.snapshotter = "$1"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.options.BinaryName = "$LAB/runc"
END
  daemon containerd containerd --config "$LAB/containerd.toml"
  within 60 ctr version
  for archive in "$LAB"/*.tar; do ctr -n k8s.io images import --snapshotter "$1" "$archive"; done

  echo '{"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": true}, "cgroupsPerQOS": false, "enforceNodeAllocatable": [],
    "failSwapOn": false, "oomScoreAdj": 0, "makeIPTablesUtilChains": false, "localStorageCapacityIsolation": false,
    "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"}, "syncFrequency": "5s",
    "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
    "authorization": {"mode": "AlwaysAllow"}}' >"$LAB/kubelet.json"
  restartable kubelet kubelet --config "$LAB/kubelet.json" --kubeconfig "$KUBECONFIG" --resolv-conf "$LAB/resolv.conf" \
    --hostname-override n1 --node-ip "$NODE_IP"
  within 90 kubectl wait node/n1 --for=condition=Ready --timeout 1s
}
