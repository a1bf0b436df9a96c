# Alert rules for clusterctl. docs/metrics.md describes them and their series.
groups:
  - name: clusterctl-availability
    rules:
      - alert: ClusterctlDown
        expr: up{job="clusterctl"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The cluster at {{ $labels.instance }} gives no metrics."
          description: It is down, its routing process is silent, or it refuses the scrape's key. See `clusterctl logs`.

      - alert: ClusterctlModelNotReady
        expr: clusterctl_model_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} has no worker, so its requests wait or time out."
          description: "`clusterctl status` has each worker's last error."

      - alert: ClusterctlRequestsFailing
        expr: rate(clusterctl_requests_failed_total[5m]) / rate(clusterctl_requests_total[5m]) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model_name }} fail."
          description: "`clusterctl logs router` has each request's error."

      - alert: ClusterctlWorkersMissing
        expr: clusterctl_workers_missing > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} lacks {{ $value }} of its workers."
          description: Their replacements do not start. `clusterctl status` has each worker's last error.

      - alert: ClusterctlProcessesRestarting
        expr: round(increase(clusterctl_processes_lost_total[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} {{ $labels.process }} processes were lost lately at {{ $labels.instance }}."
          description: "`clusterctl logs supervisor` gives the causes, such as the out-of-memory killer."

      - alert: ClusterctlRouterTasksFailing
        expr: increase(clusterctl_task_failures_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A background task of the router at {{ $labels.instance }} failed, and was started again."
          description: "`clusterctl logs router` has the traceback."

  - name: clusterctl-load
    rules:
      # The number that wait, over the rate of admissions, is the wait. That is infinite if none is admitted.
      - alert: ClusterctlQueueLong
        expr: vllm:num_requests_waiting{job="clusterctl"} / rate(vllm:request_queue_time_seconds_count[5m]) > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "More than 30 s of requests wait for {{ $labels.model_name }}."
          description: "`clusterctl status` names the bottleneck."

      - alert: ClusterctlRequestsShed
        expr: rate(clusterctl_requests_shed_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} is full, and refuses {{ $value | printf \"%.2f\" }} requests a second."
          description: "`clusterctl status` names the bottleneck. A tenant's own limits do not count here."

      # A share of only a few requests says little.
      - alert: ClusterctlObjectivesMissed
        expr: |
          sum without (verdict) (rate(clusterctl_objective_requests_total{verdict="missed"}[5m]))
            / sum without (verdict) (rate(clusterctl_objective_requests_total[5m])) > 0.1
          and sum without (verdict) (increase(clusterctl_objective_requests_total[5m])) >= 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model_name }} miss their objectives."
          description: "`clusterctl status` shows the objectives in force, and names the bottleneck."

  - name: clusterctl-kv
    rules:
      # A model without workers shows a usage of 1, and has an alert of its own.
      - alert: ClusterctlKVNearlyFull
        expr: avg_over_time(vllm:kv_cache_usage_perc[5m]) > 0.9 and clusterctl_model_ready == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests hold {{ $value | humanizePercentage }} of the KV blocks in a pool of {{ $labels.model_name }}."
          description: Add workers or memory, or give `--kv-cache-dtype int8`.

      - alert: ClusterctlKVRecomputed
        expr: rate(clusterctl_recomputed_tokens_total[5m]) / rate(vllm:prompt_tokens_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model_name }} computes {{ $value | humanizePercentage }} of its prompt tokens twice."
          description: A store loses chunks, or streams are preempted. The routes in `clusterctl logs router` say which.

      - alert: ClusterctlStoreDown
        expr: clusterctl_store_up == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The store {{ $labels.tier }} of {{ $labels.instance }} is not in use."
          description: Requests are still served, but without its cache and its hand-offs. `clusterctl status` has its error.
