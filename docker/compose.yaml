# PostgreSQL, a Ray head, workers and the dashboard, on one machine. See docs/containers.md.
name: tuner

x-database: &database
  TUNER_DB: postgresql://tuner@database/tuner
  PGPASSWORD: &password ${TUNER_DB_PASSWORD:?set it, for example to the output of openssl rand -hex 32}

x-token: &token
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it, for example to the output of openssl rand -hex 32}

x-tuner: &tuner
  image: tuner:cpu
  pull_policy: never
  init: true
  restart: unless-stopped
  shm_size: 512m
  volumes:
    - runs:/runs

x-health: &health
  interval: 15s
  timeout: 20s
  retries: 5
  start_period: 60s

services:
  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: tuner
      POSTGRES_PASSWORD: *password
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      <<: *health
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tuner]

  head:
    <<: *tuner
    # Only this service builds tuner:cpu: concurrent builds of one tag can fail under BuildKit.
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: [TORCH_INDEX]
    command: [tuner-node, --head, --num-cpus=0, --num-gpus=0, --dashboard-host=0.0.0.0]
    environment:
      <<: [*database, *token]
    ports:
      - 127.0.0.1:8265:8265
    depends_on:
      database: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8265/api/gcs_healthz')"]

  worker:
    <<: *tuner
    command: [tuner-node, "--address=head:6379", "--num-cpus=${TUNER_WORKER_CPUS:-2}"]
    environment: *token
    depends_on:
      head: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, ray, health-check, "--address=head:6379"]

  dashboard:
    <<: *tuner
    command: [tuner, dashboard, --host=0.0.0.0, --port=8080]
    environment: *database
    volumes:
      - runs:/runs:ro
    ports:
      - 127.0.0.1:8080:8080
    depends_on:
      database: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 8080))"]

volumes:
  database:
  runs:
