"""Tell whether a GGUF model could take images, and find the projector files that may belong to it."""

import re
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from llm_engine.checkpoint.gguf.files import cache_key
from llm_engine.disk_cache import cached_value, source_digest

_ARCHITECTURES = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe", "gemma3", "gemma4", "mistral3", "mistral4")
_LLAMA_MARKERS = ("<fake_token_around_image>", "[IMG_BREAK]")  # SmolVLM and Mistral Small have Llama's architecture.
_TYPES = ("BF16", "F16", "F32")  # Trained in the first, a tower is exact in it. Quantised files come after these.


class TextHalf(NamedTuple):
    """What a model's own file says that matters only to images."""

    architecture: str
    rotary_sections: list[int]
    added_tokens: dict[str, int]  # with their ids


def read_text_half(path: Path) -> TextHalf | None:
    """Return None for a model of which no variant takes images."""

    def compute() -> TextHalf | None:
        from gguf import TokenType

        from llm_engine.checkpoint.gguf.header import read_header
        from llm_engine.checkpoint.gguf.metadata import Metadata

        metadata = Metadata(str(path), read_header(path, str(path)).metadata)
        architecture = metadata.get("general.architecture", str)
        vocabulary = metadata.under("tokenizer.ggml")
        tokens = zip(vocabulary.get("tokens", list[str], []), vocabulary.get("token_type", list[int], []), strict=False)
        kinds = (TokenType.CONTROL, TokenType.USER_DEFINED)
        added = {token: index for index, (token, kind) in enumerate(tokens) if kind in kinds}
        if architecture not in _ARCHITECTURES and not (architecture == "llama" and added.keys() & _LLAMA_MARKERS):
            return None
        sections = metadata.under(architecture).get("rope.dimension_sections", list[int], [])
        return TextHalf(architecture, sections, added)

    key = [cache_key(path), source_digest("vision/gguf/files.py")]
    return cached_value("gguf", key, TextHalf | None, compute)  # type: ignore[arg-type]


def local_projectors(model: Path) -> list[Path]:
    """List the projectors beside a model. In the hub's cache, those at the top of its repository count too."""
    folders = [model.parent, *(folder for folder in model.parents[1:] if folder.parent.name == "snapshots")]
    paths = (str(path) for folder in folders for path in folder.glob("*") if path.is_file())
    return list(map(Path, ranked_projectors(model.name, paths)))


def ranked_projectors(model: str, names: Iterable[str]) -> list[str]:
    """Choose the projectors among these files. The first is the one that is named most like the model, and exact."""

    def rank(name: str) -> tuple[int, int, str]:
        words = _words(name)
        pairs = zip((word for word in words if word != "MMPROJ"), _words(model), strict=False)
        shared = list(takewhile(lambda pair: pair[0] == pair[1], pairs))
        return -len(shared), next((index for index, each in enumerate(_TYPES) if each in words), len(_TYPES)), name

    files = (name for name in names if not PurePosixPath(name).name.startswith("."))
    return sorted((name for name in files if "MMPROJ" in _words(name) and name.lower().endswith(".gguf")), key=rank)


def _words(name: str) -> list[str]:
    return re.split(r"[-_.]", PurePosixPath(name).stem.upper())
