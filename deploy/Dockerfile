# An image for CPU hosts, as one machine or as a node of a Ray. From the repository's root:
#   docker build -f deploy/Dockerfile -t clusterctl:0.2.0 .
#   docker run --init --shm-size 1g -e CLUSTERCTL_API_KEY -p 127.0.0.1:8000:8000 -v clusterctl:/cache clusterctl:0.2.0
#
# This file has never been built. docs/tested.md says how far it is checked.

FROM python:3.12-slim-bookworm

# KubeRay's probes and the health check of compose.yaml call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

# Name an index of CPU builds of torch here, or pip may bring gigabytes of CUDA libraries.
ARG PIP_EXTRA_INDEX_URL
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src

RUN useradd --create-home --uid 1000 clusterctl && install -d -o clusterctl /cache /state
USER 1000
WORKDIR /home/clusterctl

# A Ray that `up` starts needs none of these settings. They are for `ray start`, and docs/scaling.md explains them.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:0/ \
    RAY_DASHBOARD_STARTUP_TIMEOUT_S=300 \
    RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT=300 \
    RAY_worker_register_timeout_seconds=300 \
    RAY_ROTATION_MAX_BYTES=33554432 \
    RAY_ROTATION_BACKUP_COUNT=1 \
    METRICS_RECORD_INTERVAL_S=60 \
    RAY_enable_worker_prestart=0 \
    RAY_prestart_worker_first_driver=0 \
    RAY_worker_niceness=0 \
    RAY_memory_monitor_refresh_ms=0 \
    AUTOSCALER_METRIC_PORT=0 \
    DASHBOARD_METRIC_PORT=0

ENV HF_HOME=/cache/huggingface \
    CLUSTERCTL_CACHE=/cache/clusterctl

EXPOSE 8000 50051
CMD ["clusterctl", "up", "--host", "0.0.0.0", "--follow-logs"]
