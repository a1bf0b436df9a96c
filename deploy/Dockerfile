# An image for CPU hosts, as one machine or as a node of a Ray. From the repository's root:
#   docker build -f deploy/Dockerfile -t clusterctl:0.2.0 .
#   docker run --init --shm-size 4g -e CLUSTERCTL_API_KEY -p 8000:8000 -v clusterctl:/cache clusterctl:0.2.0
#
# NOT CHECKED: this file has never been built or run.

FROM python:3.12-slim-bookworm

# KubeRay's probes call wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

# Name an index of CPU builds of torch here, or pip may bring gigabytes of CUDA libraries.
ARG PIP_EXTRA_INDEX_URL
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src

RUN useradd --create-home --uid 1000 clusterctl && install -d -o clusterctl /cache
USER 1000
WORKDIR /home/clusterctl

# Without this file a Ray head asks the clouds' metadata addresses where it runs, even with usage statistics off.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:0/ \
    RAY_worker_niceness=0 \
    HF_HOME=/cache/huggingface \
    CLUSTERCTL_CACHE=/cache/clusterctl

EXPOSE 8000 50051
CMD ["clusterctl", "up", "--host", "0.0.0.0", "--follow-logs"]
