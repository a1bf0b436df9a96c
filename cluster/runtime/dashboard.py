"""Show in Ray's dashboard what Ray does not know of: the logs of our other processes, our events and our metrics."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray._private.event.event_logger import get_event_logger
from ray.core.generated.event_pb2 import Event

from cluster.process.logs import one_line
from cluster.runtime.node_tasks import own_node, session_folder
from cluster.runtime.ray_metrics import Sample

logger = logging.getLogger(__name__)
METRICS_FILE = "metrics.txt"


class Dashboard:
    """The files that Ray's dashboard reads for one cluster. None of them is worth failing for."""

    def __init__(self, log_folder: Path) -> None:
        self._log_folder = log_folder
        self._events: Any = None
        self._metrics_text = ""

    def open(self) -> None:
        """Link our log folder into that of this host's Ray node, and begin to report events. Ray must be running."""
        ray_logs = session_folder(own_node()) / "logs"
        link = ray_logs / f"clusterctl-{self._log_folder.parent.name}"
        try:
            link.unlink(missing_ok=True)  # A Ray that is joined may have the link of an earlier run.
            link.symlink_to(self._log_folder)
            self._events = get_event_logger(Event.SourceType.CLUSTER_LIFECYCLE, str(ray_logs))
        except OSError as error:
            logger.warning("Ray's dashboard will lack our logs or events: %s", error)

    def report_event(self, text: str) -> None:
        if self._events:
            self._events.info(one_line(text))

    def show_metrics(self, samples: Iterable[Sample]) -> None:
        """Put the metrics beside the logs. Ray draws none without Grafana, but it shows any file there."""
        text = format_metrics(samples)
        if text != self._metrics_text:
            with suppress(OSError):  # The supervisor reports a full disk by itself.
                draft = self._log_folder / f"{METRICS_FILE}.tmp"
                draft.write_text(text, encoding="utf-8")
                draft.replace(self._log_folder / METRICS_FILE)
                self._metrics_text = text


def format_metrics(samples: Iterable[Sample]) -> str:
    """Return a line for each series, model by model, without histograms' buckets and what only a gateway reads."""
    lines = []
    for name, _, labels, value in sorted(samples, key=lambda sample: sample[2]["model_name"]):
        if not name.endswith(("_bucket", "_info")):
            details = [f"{key}={text}" for key, text in labels.items() if key != "model_name"]
            number = f"{value:,.3f}".removesuffix(".000")
            lines.append(one_line(" ".join([f"{labels['model_name']}:", name, *details, number])) + "\n")
    return "".join(lines)
