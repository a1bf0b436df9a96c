"""Say where derived files are kept between runs."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    """Return the folder of packed weights, compiled kernels and facts about checkpoints. It is safe to delete."""
    return Path(os.environ.get("CLUSTERCTL_CACHE") or user_cache_path("clusterctl"))
