# Scrapes a cluster on this host that was started with `--metrics-port 8001`:
#   prometheus --config.file=deploy/prometheus/prometheus.yml --web.listen-address=127.0.0.1:9090
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: clusterctl # The rules know the job by this name.
    static_configs:
      - targets: ["127.0.0.1:8001"]
    # For the tenants' series too, scrape the HTTP port instead, with a file that holds one admin key and no name:
    # authorization: {credentials_file: admin.key}
    # For a cluster with --tls-cert:
    # scheme: https
    # tls_config: {ca_file: cert.pem}
