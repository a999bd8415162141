# docker compose up                        one replica
# docker compose --profile production up   three behind nginx; needs the two secrets in .env
# docker compose --profile siblings up     one, whose sandboxes are containers of this engine
#
# Each listens on port 16010. docs/deploy.md has the rest.

name: emberd

x-server: &server
  image: ${SERVER_IMAGE:-emberd}
  build: { context: ., dockerfile: images/server/Dockerfile }
  env_file: [{ path: .env, required: false }]
  restart: unless-stopped
  stop_grace_period: 60s
  mem_limit: ${REPLICA_MEMORY:-4g}
  memswap_limit: ${REPLICA_MEMORY:-4g}
  pids_limit: 8192
  read_only: true
  tmpfs: [/tmp]
  volumes: [packages:/var/cache/emberd]
  cap_drop: [ALL]
  security_opt:
    - no-new-privileges
    # These three let an unprivileged process make namespaces, with a /proc in each.
    - seccomp=deploy/seccomp.json
    - apparmor=emberd-container
    - systempaths=unconfined

x-ports: &ports ["${PUBLISH:-127.0.0.1:16010}:16010"]

services:
  emberd:
    <<: *server
    # The empty profile is the one in force where none is named.
    profiles: [""]
    ports: *ports

  replica:
    <<: *server
    profiles: [production]
    deploy: { replicas: 3 }
    environment:
      # The engine's DNS gives this name every replica's address.
      EMBERD_REPLICAS_PEERS: replica

  nginx:
    profiles: [production]
    image: ${NGINX_IMAGE:-nginx:1.28-alpine}
    entrypoint: [nginx, -e, stderr, -c, /etc/nginx/emberd.conf]
    depends_on: { replica: { condition: service_healthy } }
    ports: *ports
    restart: unless-stopped
    stop_signal: SIGQUIT
    user: "65534:65534"
    read_only: true
    # It holds request bodies before any key is checked.
    tmpfs: ["/tmp:size=1g"]
    mem_limit: 1536m
    volumes: [./deploy/nginx.conf:/etc/nginx/emberd.conf:ro]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    ulimits: { nofile: 16384 }

  siblings:
    <<: *server
    profiles: [siblings]
    ports: *ports
    # Whoever has the engine's socket is root on the host, whichever user they run as.
    user: "0:0"
    security_opt: [no-new-privileges]
    environment:
      EMBERD_RUNTIME: docker
      EMBERD_STATE_DIR: &state ${SIBLINGS_DIR:-/var/lib/emberd-siblings}
      EMBERD_PACKAGES_STORE: ${SIBLINGS_DIR:-/var/lib/emberd-siblings}/packages
      EMBERD_SOCKET: /tmp/emberd.sock
    volumes:
      - /var/run/docker.sock:/var/run/docker.sock
      # The engine mounts files from here into sandboxes, so both must know them by one path.
      - { type: bind, source: *state, target: *state, bind: { create_host_path: true } }

volumes:
  packages:
