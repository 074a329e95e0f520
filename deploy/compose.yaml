# A fleet on one machine. docs/deploy.md has the steps; both passwords come from .env beside this file.
name: evalfleet

x-confined: &confined
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]

x-store: &store
  EVALFLEET_STORE: s3://evals
  AWS_ENDPOINT_URL: http://minio:9000
  AWS_ACCESS_KEY_ID: evalfleet
  AWS_SECRET_ACCESS_KEY: ${MINIO_PASSWORD:?put one in deploy/.env, such as the output of openssl rand -hex 24}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile

services:
  redis:
    <<: *confined
    image: redis:8
    user: redis
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?put one in deploy/.env, such as the output of openssl rand -hex 24}
    # The configuration is passed on standard input, since every user of the host can read a command line.
    command:
      - sh
      - -c
      - |
        exec redis-server - <<END
        requirepass "$$(printf %s "$$REDISCLI_AUTH" | sed 's/[\\"]/\\&/g')"
        appendonly yes
        maxmemory-policy noeviction
        END
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      start_period: 1m
    ports: ["127.0.0.1:6379:6379"]
    volumes: [redis:/data]

  minio:
    <<: *confined
    build: {context: .., dockerfile: deploy/minio.Dockerfile}
    environment:
      MINIO_ROOT_USER: evalfleet
      MINIO_ROOT_PASSWORD: ${MINIO_PASSWORD}
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    # On a single drive, each top-level directory is a bucket.
    command: [sh, -c, mkdir -p evals && exec minio server --quiet .]
    healthcheck:
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9000"]
      interval: 2s
      start_period: 1m
    ports: ["127.0.0.1:9000:9000"]
    volumes: [minio:/data]

  worker:
    <<: *confined
    build: *build
    command: [worker, --slots, "${SLOTS:-2}"]
    environment:
      <<: *store
      EVALFLEET_BROKER: redis://:${REDIS_PASSWORD}@redis:6379/0
    # Model keys.
    env_file: [{path: worker.env, required: false}]
    depends_on:
      redis: {condition: service_healthy}
      minio: {condition: service_healthy}
    deploy:
      replicas: ${WORKERS:-2}
    # The drain timeout for running trials.
    stop_grace_period: 1h
    # Required by bubblewrap, which needs neither capabilities nor root.
    security_opt:
      - no-new-privileges:true
      - seccomp=unconfined # the default filter refuses new namespaces and pivot_root
      - apparmor=unconfined # the default profile refuses mount
      - systempaths=unconfined # the kernel refuses a new /proc while parts of the old one are masked

  dashboard:
    <<: *confined
    build: *build
    command: [view, --host, 0.0.0.0, --port, "7878"]
    environment: *store
    depends_on:
      minio: {condition: service_healthy}
    ports: ["127.0.0.1:7878:7878"]

volumes:
  redis:
  minio:
