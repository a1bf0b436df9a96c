"""The records between the launcher and its cluster, sent as JSON lines on pipes that no one else can read."""

from typing import Any, Literal

from msgspec import Struct

from clusterctl.launch.options import UpOptions

SECRET_VARIABLES = ("CLUSTERCTL_API_KEY", "CLUSTERCTL_ADMIN_KEY", "CLUSTERCTL_STORE_PASSWORD")


class Secrets(Struct, frozen=True):
    """The values of SECRET_VARIABLES, which the cluster's processes do not inherit."""

    api_key: str | None
    admin_key: str | None
    store_password: str | None

    def __repr__(self) -> str:
        return "Secrets(...)"


class OptionSources(Struct, frozen=True):
    """Where the options came from, so that a reload can read them again."""

    flags: dict[str, Any]  # checked, by field name
    config_file: str | None
    folder: str  # what a relative path in the flags starts from


class LaunchSpec(Struct, frozen=True):
    """All that a cluster is started from."""

    options: UpOptions  # those of the whole cluster, and the defaults of each model
    models: tuple[UpOptions, ...]
    secrets: Secrets
    sources: OptionSources


class Event(Struct, frozen=True):
    """The supervisor's progress, for the launcher."""

    kind: Literal["progress", "note", "ready", "failed"]
    text: str = ""
    tasks: dict[str, str] = {}  # of `ready`: what each model does, by its name
