"""What a router needs to serve one model without a supervisor."""

from router.catalog import Catalog, Deployment
from router.settings import ChatSettings, DispatchSettings


def one_model(config, dispatch=None, tenants=None, served_model_names=(), chat_template=None, tool_call_parser="auto"):
    """Return the catalog of a cluster with one deployment, whose id is that of a request which names none."""
    names, chat = tuple(served_model_names) or (config.name,), ChatSettings(chat_template, tool_call_parser)
    return Catalog((Deployment("", names, config, dispatch or DispatchSettings(), chat),), tenants or {})


class NoSupervisor:
    """It only records the workers that are lost."""

    def __init__(self):
        self.lost = []

    def replace_worker(self, worker_id, cause):
        self.lost.append((worker_id, cause))
