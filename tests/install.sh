#!/bin/bash
# Installs the last commit from a git URL, and the working tree from `cargo package`'s output,
# and checks that each binary syncs. Debug builds: tests/node/run.sh covers the release profile.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# The tests' dependencies are reused: with the examples, they have the same features. Cargo would reuse
# this crate too, wherever it came from, unless its profile differs.
units=32
install_and_sync() { # NAME CARGO-INSTALL-ARGUMENT...
  cargo install --locked --debug --bins --examples --target-dir target --root "$scratch/$1" \
    --config "profile.dev.package.pod-status-syncer.codegen-units=$((units += 1))" "${@:2}"
  SYNCER_UNDER_TEST=$scratch/$1/bin/pod-status-syncer \
    cargo test --test clusters -- --exact leadership::lifecycle::it_says_what_it_connected_to_and_syncs | grep -F ' 1 passed'
}

install_and_sync git --git "file://$PWD" --rev "$(git rev-parse HEAD)"

cargo package --locked --no-verify --allow-dirty --target-dir "$scratch"
tar -xzf "$scratch"/package/pod-status-syncer-*.crate -C "$scratch"
install_and_sync crate --path "$scratch"/pod-status-syncer-*/
