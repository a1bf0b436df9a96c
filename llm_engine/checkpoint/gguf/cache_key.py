"""The key under which the disk cache keeps what a GGUF model's headers say."""

from hashlib import sha256
from pathlib import Path

from llm_engine.checkpoint.gguf.names import gguf_files
from llm_engine.spec.errors import StartError


def cache_key(path: Path) -> list[object]:
    """Return a key that changes with any file of the model at `path`, and with the code that reads it."""
    code = sha256(b"".join(module.read_bytes() for module in sorted(Path(__file__).parent.glob("*.py"))))
    key: list[object] = [code.hexdigest()]
    for part in gguf_files(path):
        if not part.is_file():
            raise StartError(f"{path} is incomplete: {part.name} is missing; download it into the same folder")
        stat = part.stat()
        key.append([str(part), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    return key
