"""The files of a GGUF model. Their names tell its quantisation type, and the parts of a split model."""

import re
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path, PurePosixPath

from llm_engine.spec.errors import StartError

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TYPE = re.compile(r"(?<![A-Z\d])(?:[IT]?Q\d\w*|(?:BF|FP?)(?:16|32)|MXFP4\w*)(?![A-Z\d])")


def split_parts(name: str) -> list[str]:
    """Return the names of all the files of a model, in order, given that of any one."""
    if not (split := _SPLIT.fullmatch(name)):
        return [name]
    return [f"{split[1]}-{part:05}-of-{split[2]}{split[3]}" for part in range(1, int(split[2]) + 1)] or [name]


def gguf_files(path: Path) -> list[Path]:
    """List the files of the model that `path` belongs to, whether or not they exist."""
    return [path.with_name(name) for name in split_parts(path.name)]


def cache_key(path: Path) -> list[object]:
    """Return a disk cache key that changes with any file of the model at `path`, and with the code that reads it."""
    code = sha256(b"".join(module.read_bytes() for module in sorted(Path(__file__).parent.glob("*.py"))))
    key: list[object] = [code.hexdigest()]
    for part in gguf_files(path):
        if not part.is_file():
            raise StartError(f"{path} is incomplete: {part.name} is missing; download it into the same folder")
        stat = part.stat()
        key.append([str(part), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    return key


def gguf_models(names: Iterable[str]) -> list[str]:
    """Return the first file of each model among these files. Vision projectors and the like are left out."""
    models = {}
    for name in sorted(names):
        if name.lower().endswith(".gguf") and not re.search(r"(^|/)\.|mmproj|imatrix\.gguf", name.lower()):
            models[_stem(name)] = split_parts(name)[0]
    return list(models.values())


def matching_models(models: list[str], wanted: str) -> list[str]:
    """Return the models of the type `wanted`, or the one that it names, in any case."""
    wanted = _stem(wanted)
    by_name = [name for name in models if _stem(name) == wanted]
    endings = tuple(separator + wanted for separator in "-./")
    return by_name or [name for name in models if _type(name) == wanted or _stem(name).endswith(endings)]


def choose_model(repository: str, models: list[str], wanted: str) -> str:
    """Return the one model that `wanted` selects, or raise `StartError` with the choices."""
    if not models:
        raise StartError(f"{repository} has no GGUF files; leave out :{wanted}")
    matches = matching_models(models, wanted)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise StartError(f"{repository} has several {wanted} files; give {repository}:FILE with {' or '.join(matches)}")
    raise StartError(f"{repository} has no GGUF file of the type {wanted!r}; {type_choices(repository, models)}")


def type_choices(repository: str, models: list[str]) -> str:
    """Return the advice that lists the types of a repository's models."""
    return f"give {repository}:TYPE with one of {', '.join(dict.fromkeys(_type(name) or name for name in models))}"


def _stem(name: str) -> str:
    return (split[1] if (split := _SPLIT.fullmatch(name)) else name).upper().removesuffix(".GGUF")


def _type(name: str) -> str | None:
    return next(reversed(_TYPE.findall(PurePosixPath(_stem(name)).name)), None)
