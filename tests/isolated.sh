#!/bin/bash
# Usage: tests/isolated.sh COMMAND...
# Runs COMMAND with a network, mounts and processes of its own: nothing outside can be reached,
# and nothing is left behind. Needs root.
set -euo pipefail
export LAB_ISOLATED=1
exec unshare --net --mount --pid --uts --fork --kill-child --mount-proc \
  bash -c 'ip link set lo up && "$@"; exit' bash "$@"
