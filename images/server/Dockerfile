# The daemon, with the embedded runtime. Build it from the root of the repository:
#
#     docker build --file images/server/Dockerfile --tag emberd .

# Sandboxes run this image's Python, and see its programs and libraries.
ARG BASE=python:3.11-slim
ARG BUILDER=rust:1.95-bookworm

FROM ${BUILDER} AS build
USER 0
WORKDIR /source
COPY . .
# A binary in the context, to use in place of compiling one. BUILDER then needs only a shell.
ARG BINARY=
RUN [ -n "$BINARY" ] || cargo build --release --locked \
    && install -D "${BINARY:-target/release/emberd}" /out/emberd

FROM ${BASE} AS tools
USER 0
WORKDIR /source
COPY . .
# A simple index, or a folder of wheels in the context. The daemon checks each tool's hash.
ARG INDEX=https://pypi.org/simple
RUN mkdir /out && for tool in uv=0.13.15 ruff=0.17.8; do \
        python3 daemon/src/environments/python/fetch_tool.py "${tool%=*}" "${tool#*=}" "$(uname -m)" \
            >"/out/${tool%=*}" || exit; \
    done && chmod 755 /out/*

FROM ${BASE}
USER 0
COPY images/sandbox/prepare.py /prepare.py
RUN python3 -I /prepare.py && rm /prepare.py \
    && install -d -o 10001 -g 10001 /var/lib/emberd /var/cache/emberd
# Not in a bin/ of the base, which sandboxes would see.
COPY --from=tools /out /opt/emberd
COPY deploy/seccomp.json images/server/ready.py /opt/emberd/
COPY --from=build /out /opt/emberd
COPY images/server/emberd.toml /etc/emberd/

# By `container` the daemon knows to name the flags that it lacks. A user's own emberd.toml goes in
# /config/emberd, and is read above the image's.
ENV container=emberd XDG_CONFIG_HOME=/config PATH=${PATH:-/usr/local/bin:/usr/bin:/bin}:/opt/emberd
USER 10001:10001
VOLUME /var/lib/emberd /var/cache/emberd
EXPOSE 16010
HEALTHCHECK --interval=5s --timeout=15s --start-period=60s CMD ["python3", "-I", "/opt/emberd/ready.py"]
ENTRYPOINT ["emberd"]
CMD ["serve", "--generate-key"]
