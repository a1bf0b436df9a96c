"""The files of a GGUF model. Their names tell its quantisation type, and the parts of a split model."""

import re
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path, PurePosixPath

from llm_engine.spec.errors import StartError

_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_TYPE = re.compile(r"(?<![A-Z\d])(?:[IT]?Q\d\w*|(?:BF|FP?)(?:16|32)|(?:MX|NV)FP4\w*)(?![A-Z\d])")
_DRAFT_HEADS = "MTP|EAGLE3|DFLASH|DSPARK"
# Hidden files, vision projectors, importance matrices, and draft heads by their prefix or their folder
_NO_MODEL = re.compile(rf"(^|/)(\.|({_DRAFT_HEADS})[-_./]|IMATRIX[^/]*$)|MMPROJ")
_DRAFT_WORD = re.compile(rf"[-_.]({_DRAFT_HEADS})([-_.][^/]*)?$")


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


def gguf_models(names: Iterable[str], wanted: str = "") -> list[str]:
    """Return the first file of each model among these files. What is published beside models is left out.

    A word such as MTP late in a name marks either a draft head or a model that includes one. Such a file counts
    only if all are named so, or if `wanted` is its name.
    """
    models = {_stem(name): split_parts(name)[0] for name in sorted(names) if _may_be_model(name)}
    marked = {stem for stem in models if _DRAFT_WORD.search(stem)}
    drafts = marked - {_stem(wanted)} if len(marked) < len(models) else set()
    return [name for stem, name in models.items() if stem not in drafts]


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


def _may_be_model(name: str) -> bool:
    if not name.lower().endswith(".gguf") or _NO_MODEL.search(name.upper()):
        return False
    # A model that was quantised with an importance matrix may say so, but it also states its type.
    return "IMATRIX" not in PurePosixPath(name.upper()).name or "Q" in (_type(name) or "")


def _stem(name: str) -> str:
    return (split[1] if (split := _SPLIT.fullmatch(name)) else name).upper().removesuffix(".GGUF")


def _type(name: str) -> str | None:
    return next(reversed(_TYPE.findall(PurePosixPath(_stem(name)).name)), None)
