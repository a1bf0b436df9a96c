"""Make our private Ray small and quiet. Its defaults suit many nodes and short tasks, and take a tenth of an idle core.

`ray.init` has no argument for two of the changes, so they are patches. Without them Ray runs five more processes, which
take 155 MiB, 1.5% of an idle core and 1.5 s of CPU at each start.
"""

import os
from functools import partial
from typing import Any

from ray._private import parameter, ray_constants, services

# There is one node, whose processes the supervisor watches itself. Ray ignores a variable that it does not know.
QUIET_SETTINGS = {
    "RAY_raylet_report_resources_period_milliseconds": 1000,
    "RAY_raylet_check_gc_period_milliseconds": 10_000,
    "RAY_gcs_pull_resource_loads_period_milliseconds": 30_000,
    "RAY_ray_syncer_message_refresh_interval_ms": 30_000,
    "RAY_health_check_period_ms": 15_000,
    "RAY_object_manager_timer_freq_ms": 5000,
    "RAY_free_objects_period_milliseconds": 10_000,
    "RAY_local_fs_monitor_interval_ms": 10_000,
    "RAY_kill_idle_workers_interval_ms": 5000,
    "RAY_core_worker_internal_heartbeat_ms": 10_000,
    "RAY_report_worker_backlog_interval_ms": 10_000,
    "RAY_task_events_report_interval_ms": 5000,
    "RAY_ray_events_report_interval_ms": 5000,
    "RAY_io_context_event_loop_lag_collection_interval_ms": -1,
    "RAY_io_context_monitor_probe_interval_ms": 10_000,
    "RAY_debug_dump_period_milliseconds": 300_000,
    "RAY_event_stats": 0,
    "RAY_metrics_report_interval_ms": 20_000,
    "RAY_raylet_death_check_interval_milliseconds": 10_000,
    "RAY_raylet_liveness_self_check_interval_ms": 60_000,
    "RAY_raylet_check_for_unexpected_worker_disconnect_interval_ms": 5000,
    "RAY_grpc_client_check_connection_status_interval_milliseconds": 1000,
    "REPORTER_UPDATE_INTERVAL_MS": 15_000,
    "RAY_DASHBOARD_STATS_UPDATING_INTERVAL": 3,  # It only merges those reports, whose delay Ray's 15 s would double.
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": 30,
    "GCS_CHECK_ALIVE_INTERVAL_SECONDS": 30,
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": 5,
}
# Each of these is a process. Those left out serve Ray Data, Serve and Train, and usage statistics.
DASHBOARD_MODULES = ("NodeHead", "StateHead", "ReportHead", "JobHead", "EventHead", "MetricsHead")


def make_quiet() -> None:
    """Change how this process starts Ray. A setting that the user has made in the environment stays."""
    for name, value in QUIET_SETTINGS.items():
        os.environ.setdefault(name, str(value))
    # With its agent's fixed port, a second Ray's dashboard shows no logs. The log monitor polls ten times a second for
    # a driver that takes no logs, and the other monitor is an autoscaler with nothing to scale.
    parameter.RayParams = partial(
        parameter.RayParams, dashboard_agent_listen_port=0, include_log_monitor=False, no_monitor=True
    )
    start_process = services.start_ray_process

    def start(command: list[str], process_type: str, *arguments: Any, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            command = [*command, f"--modules-to-load={','.join(DASHBOARD_MODULES)}"]
        return start_process(command, process_type, *arguments, **options)

    services.start_ray_process = start
