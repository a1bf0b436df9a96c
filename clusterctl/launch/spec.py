"""The records between the launcher and its cluster, sent as JSON lines on pipes that no one else can read."""

from typing import Literal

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


class LaunchSpec(Struct, frozen=True):
    """All that a cluster is started from."""

    options: UpOptions
    secrets: Secrets


class Event(Struct, frozen=True):
    """The supervisor's progress, for the launcher. The text of `ready` is the model's name."""

    kind: Literal["progress", "note", "ready", "failed"]
    text: str = ""
    embeds: bool = False  # of `ready`: the model gives embeddings, and no text
