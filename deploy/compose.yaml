# One cluster on this machine, with its ports on loopback. From the repository's root:
#   export CLUSTERCTL_API_KEY=$(openssl rand -hex 32) CLUSTERCTL_ADMIN_KEY=$(openssl rand -hex 32)
#   docker compose -f deploy/compose.yaml up --detach --wait
#
# This has never been run in Docker. docs/tested.md says how far it is checked.

name: clusterctl

services:
  clusterctl:
    image: clusterctl:0.2.0
    pull_policy: build  # The name is in no registry of ours.
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: [PIP_EXTRA_INDEX_URL]
    command:
      - clusterctl
      - up
      - --model=${MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      - --host=0.0.0.0
      - --metrics-port=8001
      - --follow-logs
    environment:
      CLUSTERCTL_API_KEY: ${CLUSTERCTL_API_KEY:?set it to the key that clients must send}
      CLUSTERCTL_ADMIN_KEY:  # The console needs one to show the workers.
      HF_TOKEN:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      CLUSTERCTL_HOME: /state
    ports:
      - 127.0.0.1:8000:8000
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8266:8266  # for `clusterctl dashboard --host 0.0.0.0 --port 8266`
    volumes:
      - cache:/cache
      - state:/state
    healthcheck:
      test: [CMD, wget, --quiet, --no-proxy, --tries=1, --output-document=/dev/null, "http://127.0.0.1:8000/ready"]
      interval: 10s
      timeout: 5s
      start_period: 30m  # The first start downloads the model.
    init: true
    restart: unless-stopped
    stop_grace_period: 1m  # Streams have 30 s to finish.
    shm_size: 1gb  # Ray's object store does not fit into Docker's default of 64 MB.
    ulimits: {nofile: 65536}
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging: {driver: local}  # Unlike the default, it rotates the log, which has a line for each request.

  prometheus:
    profiles: [prometheus]
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    configs:
      - {source: prometheus, target: /etc/prometheus/prometheus.yml}
      - {source: alerts, target: /etc/prometheus/alerts.yml}
    volumes:
      - prometheus:/prometheus
    restart: unless-stopped

configs:
  alerts:
    file: prometheus/alerts.yml
  prometheus:
    content: |
      global: {scrape_interval: 15s, evaluation_interval: 15s}
      rule_files: [alerts.yml]
      scrape_configs:
        - job_name: clusterctl
          static_configs: [{targets: ["clusterctl:8001"]}]

volumes:
  cache:
  state:
  prometheus:
