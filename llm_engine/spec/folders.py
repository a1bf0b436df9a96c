"""Where derived files are kept between runs."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    """Holds packed weights, compiled kernels and what was read from checkpoints. Safe to delete."""
    return Path(os.environ.get("CLUSTERCTL_CACHE") or user_cache_path("clusterctl"))
