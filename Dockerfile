# Each platform builds natively, or under emulation: docker buildx build --platform linux/amd64,linux/arm64 .
ARG BUILD_IMAGE=docker.io/library/rust:1.95-bookworm
ARG RUNTIME_IMAGE=scratch

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY . .
# Static, because the same binary runs as the plugin inside vcluster's own image.
# Naming the target keeps that flag away from procedural macros, which cannot be static.
RUN target="$(rustc --print host-tuple)" \
 && RUSTFLAGS="-C target-feature=+crt-static" cargo build --release --locked --target "$target" \
 && cp "target/$target/release/pod-status-syncer" /pod-status-syncer

FROM ${RUNTIME_IMAGE}
ARG VERSION=0.4.0
ARG REVISION=""
ARG SOURCE=""
LABEL org.opencontainers.image.title="pod-status-syncer" \
      org.opencontainers.image.description="Keeps pod status true between a virtual Kubernetes cluster and its host" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.version="${VERSION}" \
      org.opencontainers.image.revision="${REVISION}" \
      org.opencontainers.image.source="${SOURCE}"
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /pod-status-syncer /src/LICENSE /
ENV PATH=/
USER 65532:65532
ENTRYPOINT ["/pod-status-syncer"]
