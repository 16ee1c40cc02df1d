FROM rust:1.95.0-trixie AS build
# With this protoc, --no-default-features spares building one.
RUN apt-get update && apt-get install --yes --no-install-recommends protobuf-compiler
WORKDIR /source
COPY Cargo.toml Cargo.lock build.rs ./
COPY src src
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/source/target \
    cargo build --locked --no-default-features --release && strip -o /inlet target/release/inlet

FROM debian:13.6-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /inlet /usr/local/bin/
# A number, so that Kubernetes can tell that it is not root.
USER 65532:65532
ENTRYPOINT ["inlet"]
CMD ["--help"]
