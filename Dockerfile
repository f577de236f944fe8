# One image for each target:  docker build --target drover-sandbox --tag drover-sandbox:0.2.0 .
# `cargo xtask images` builds the same programs into images with no daemon.
FROM rust:1.95-bookworm AS build
# Builds for several platforms run at once, and must not share their caches.
ARG TARGETARCH
WORKDIR /src
COPY . .
RUN --mount=type=cache,id=drover-registry-$TARGETARCH,target=/usr/local/cargo/registry \
    --mount=type=cache,id=drover-target-$TARGETARCH,target=/src/target \
    programs="drover-sandbox drover-batch drover-collaset-updater drover-claimset drover-task-executor drover-image-committer kubectl-drover" \
    && cargo build --locked --release $(printf -- '--package %s ' $programs) \
    && mkdir /out && cd target/release && cp $programs /out/ \
    && mkdir -p /base/usr/lib \
    && for library in $(ldd /out/drover-sandbox /out/drover-image-committer | grep -o '/[^ ]*\.so[^ ]*'); do \
         case $library in */ld-*) cp --parents "$library" /base ;; *) cp "$library" /base/usr/lib/ ;; esac; \
       done

FROM scratch AS base
COPY --from=build /base/ /
USER 65532:65532

FROM base AS drover-sandbox
COPY --from=build /out/drover-sandbox /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/drover-sandbox"]

FROM base AS drover-batch
COPY --from=build /out/drover-batch /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/drover-batch"]

FROM base AS drover-collaset-updater
COPY --from=build /out/drover-collaset-updater /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/drover-collaset-updater"]

FROM base AS drover-claimset
COPY --from=build /out/drover-claimset /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/drover-claimset"]

FROM base AS drover-image-committer
COPY --from=build /out/drover-image-committer /usr/local/bin/image-committer
ENTRYPOINT ["/usr/local/bin/image-committer"]

# `helm test` runs the plugin.
FROM base AS kubectl-drover
COPY --from=build /out/kubectl-drover /usr/local/bin/
ENTRYPOINT ["/usr/local/bin/kubectl-drover"]

# A pod copies the executor with `cp`, and its tasks need a shell.
FROM busybox:1.37 AS drover-task-executor
COPY --from=build /out/drover-task-executor /workspace/server
RUN mkdir -p -m 1777 /var/lib/sandbox
USER 65532:65532
ENTRYPOINT ["/workspace/server"]
