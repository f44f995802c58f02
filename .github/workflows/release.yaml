# A tag such as v0.4.0 publishes the image and the chart to this repository's own packages, and the
# command line for Linux and macOS to its releases.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read
  packages: write

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: cargo test --locked

  image:
    needs: test
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    env:
      ARCH: ${{ matrix.arch }}
      TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version
        run: |
          grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
          grep -qxF "appVersion: ${GITHUB_REF_NAME#v}" charts/pod-status-syncer/Chart.yaml
      - name: Build and push
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$ARCH"
          docker build --tag "$image" --build-arg "VERSION=${GITHUB_REF_NAME#v}" \
            --build-arg "REVISION=$GITHUB_SHA" --build-arg "SOURCE=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" .
          docker run --rm "$image" --version
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$image"

  binary:
    needs: test
    strategy:
      matrix:
        include:
          # musl, because a static glibc loads the system's NSS modules to resolve a name, and crashes on newer ones.
          - {platform: linux-amd64, runner: ubuntu-24.04, target: x86_64-unknown-linux-musl, systems: fedora archlinux}
          - {platform: linux-arm64, runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl, systems: fedora}
          - {platform: darwin-amd64, runner: macos-15-intel, target: x86_64-apple-darwin, systems: ""}
          - {platform: darwin-arm64, runner: macos-15, target: aarch64-apple-darwin, systems: ""}
    runs-on: ${{ matrix.runner }}
    env:
      PLATFORM: ${{ matrix.platform }}
      TARGET: ${{ matrix.target }}
      SYSTEMS: ${{ matrix.systems }}
    steps:
      - uses: actions/checkout@v4
      - if: runner.os == 'Linux'
        run: sudo apt-get update && sudo apt-get install --yes musl-tools && echo CC=musl-gcc >>"$GITHUB_ENV"
      - name: Build, with a link under the name that kubectl looks for
        run: |
          rustup default "$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)"
          rustup target add "$TARGET"
          cargo build --release --locked --target "$TARGET"
          cp "target/$TARGET/release/pod-status-syncer" .
          ln -s pod-status-syncer kubectl-pod_status
          ./kubectl-pod_status --version
          tar -czf "pod-status-syncer-$PLATFORM.tar.gz" pod-status-syncer kubectl-pod_status LICENSE
      - name: Check that it resolves names on other distributions
        run: |
          for system in $SYSTEMS; do
            docker run --rm --volume "$PWD:/release:ro" "$system" /release/tests/resolves.sh /release/pod-status-syncer
          done
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: "*.tar.gz"

  publish:
    needs: [image, binary]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - name: Join the platforms under one tag
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - name: Push the chart, pointing at that image
        run: |
          sed -i "s|^  repository: .*|  repository: ghcr.io/${GITHUB_REPOSITORY,,}|" charts/pod-status-syncer/values.yaml
          helm package charts/pod-status-syncer --version "${GITHUB_REF_NAME#v}"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm push pod-status-syncer-*.tgz "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Publish the command line
        working-directory: dist
        run: |
          sha256sum -- *.tar.gz >SHA256SUMS
          GH_TOKEN=$TOKEN gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes -- *
