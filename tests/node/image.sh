# shellcheck shell=bash
# Builds the product's image, and one that sleeps, without pulling anything.

SYNCER_IMAGE=docker.io/library/pod-status-syncer:$(sed -n 's/^appVersion: //p' charts/pod-status-syncer/Chart.yaml)

build() { buildah --storage-driver vfs "$@"; }

# A stand-in for the Rust image: empty but for this machine's own tools, which are mounted into it.
build_toolchain_base() {
  local base=$LAB/base directory
  mkdir -p "$base"/root/{etc/ssl/certs,tmp}
  for directory in bin lib lib64; do ln -s "usr/$directory" "$base/root/$directory"; done
  cp -a /etc/alternatives "$base/root/etc/"
  cp /etc/ssl/certs/ca-certificates.crt "$base/root/etc/ssl/certs/"
  printf '%s\n' 'FROM scratch' 'COPY root /' \
    'ENV PATH=/toolchain/bin:/usr/bin CARGO_HOME=/cargo CARGO_NET_OFFLINE=true' >"$base/Dockerfile"
  [ -z "${UNOPTIMISED_IMAGE:-}" ] ||
    echo 'ENV CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16' >>"$base/Dockerfile"
  build bud --quiet --isolation chroot -t localhost/toolchain "$base"
}

check_image() { # IMAGE
  local root files
  root=$(build mount "$(build from "$1")")
  files=$(cd "$root" && find . -type f -size +0 | sort | xargs)
  [ "$files" = "./LICENSE ./etc/ssl/certs/ca-certificates.crt ./pod-status-syncer" ] || fail "the image holds $files"
  # With no loader and no libraries in there, only a static binary can do this.
  mkdir -p "$root/proc"
  unshare --mount-proc="$root/proc" chroot "$root" /pod-status-syncer plugin install /plugins/pod-status-syncer
  chroot "$root" /plugins/pod-status-syncer/plugin --version
  build inspect --type image "$1" | grep -F '"org.opencontainers.image.licenses": "Apache-2.0"' || fail "no OCI labels"
}

# Leaves in $LAB an image of the files under $LAB/NAME/root.
pack_image() { # NAME IMAGE DOCKERFILE-LINE...
  printf '%s\n' 'FROM scratch' 'COPY root /' "${@:3}" >"$LAB/$1/Dockerfile"
  build bud --quiet --isolation chroot -t "$2" "$LAB/$1"
  build push --quiet "$2" "docker-archive:$LAB/$1.tar:$2"
}

add_shell() { # NAME
  local applet
  install -D "$(command -v busybox)" "$LAB/$1/root/bin/busybox"
  for applet in sh sleep cp sed true false; do ln -s busybox "$LAB/$1/root/bin/$applet"; done
}

build_sleep_image() {
  add_shell sleep
  pack_image sleep localhost/sleep:1 'CMD ["sh", "-c", "trap exit TERM; sleep 86400 & wait"]'
}

build_syncer_image() {
  local image=$SYNCER_IMAGE bytes
  build_toolchain_base
  mkdir -p target/image
  build bud --isolation chroot --build-arg BUILD_IMAGE=localhost/toolchain -t "$image" \
    -v /usr:/usr:ro -v "$(rustc --print sysroot):/toolchain:ro" \
    -v "${CARGO_HOME:-$HOME/.cargo}/registry:/cargo/registry" -v "$PWD/target/image:/src/target" .
  check_image "$image"
  build push --quiet "$image" "docker-archive:$LAB/syncer.tar:$image"
  bytes=$(stat -c %s "$LAB/syncer.tar")
  echo "The image is $bytes bytes, uncompressed."
  [ -n "${UNOPTIMISED_IMAGE:-}" ] || ((bytes < 20000000)) || fail "the image is over 20 MB"
}
