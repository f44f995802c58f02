#!/bin/bash
# Usage: tests/resolves.sh PROGRAM
# Checks that PROGRAM can look a server's name up on this system, whether or not that name exists.
set -euo pipefail
kubeconfig=$(mktemp)
trap 'rm "$kubeconfig"' EXIT

expect() { # NAME ERROR
  local said
  echo "{clusters: [{name: c, cluster: {server: 'http://$1:1'}}], contexts: [{name: c, context: {cluster: c}}],
    current-context: c}" >"$kubeconfig"
  said=$("$program" list --kubeconfig "$kubeconfig" 2>&1) || true
  echo "$said"
  grep -qF "$2" <<<"$said"
}
program=$1
expect localhost 'Connection refused'
expect absent.invalid 'failed to lookup address'
