"""This module lets pages from the allowed origins call the cluster from a browser (CORS)."""

import re
from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from llm_engine.spec.errors import StartError

ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://(?:[a-z0-9_.-]+|\[[0-9a-f:]+\])(?::\d{1,5})?")
DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


def parse_origins(given: Sequence[str]) -> tuple[str, ...]:
    """Return origins as browsers write them, or raise StartError. Each value may list several, with commas."""
    origins = [origin.strip().removesuffix("/").lower() for value in given for origin in value.split(",")]
    for origin in origins:
        if not ORIGIN.fullmatch(origin):
            raise StartError(f"--allowed-origins cannot be {origin!r}; give one such as http://localhost:3000, or *")
    return tuple(DEFAULT_PORT.sub(r"\1\2", origin) for origin in origins)


def allow_origins(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    if not origins:
        return app
    exposed = ("x-request-id", "request-id", "retry-after")
    return CORSMiddleware(app, origins, ("GET", "POST", "DELETE"), allow_headers=("*",), expose_headers=exposed)
