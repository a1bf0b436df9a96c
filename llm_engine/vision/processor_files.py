"""Read the settings of a checkpoint's image processor."""

from pathlib import Path
from typing import Any

from llm_engine.checkpoint.json_files import optional_json

PROCESSOR_FILE = "preprocessor_config.json"


def processor_settings(folder: Path) -> dict[str, Any]:
    """Return none if the folder has none. Transformers 5 saves them within the settings of the whole processor."""
    nested = optional_json(folder / "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else optional_json(folder / PROCESSOR_FILE)
