"""Read a checkpoint's JSON files, in any encoding that an editor may save, or raise `StartError`."""

import json
from pathlib import Path
from typing import Any

from llm_engine.spec.errors import StartError


def read_any_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise StartError(f"cannot read {path} ({error.strerror}); give a checkpoint in Transformers format") from error
    except (ValueError, RecursionError) as error:
        raise StartError(f"{path} is not valid JSON ({error}); correct it or download it again") from error


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file."""
    content = read_any_json(path)
    if not isinstance(content, dict):
        raise StartError(f"{path} does not hold a JSON object; correct it or download it again")
    return content


def optional_json(path: Path) -> dict[str, Any]:
    """Return the object in a JSON file, or an empty one if there is no such file."""
    return read_json(path) if path.exists() else {}
