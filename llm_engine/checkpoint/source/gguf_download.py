"""Download the GGUF model that `REPO:TYPE` names, once its headers show that it can run."""

from contextlib import suppress
from math import prod
from pathlib import Path
from tempfile import NamedTemporaryFile

from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from llm_engine.checkpoint.gguf.blocks import BLOCK_TYPES
from llm_engine.checkpoint.gguf.describe import describe_headers
from llm_engine.checkpoint.gguf.files import choose_model, gguf_models, split_parts
from llm_engine.checkpoint.gguf.header import MAX_HEADER_BYTES, Header, HeaderCutShort, read_header
from llm_engine.checkpoint.gguf.metadata import Metadata
from llm_engine.checkpoint.gguf.model import StoredTensor
from llm_engine.checkpoint.gguf.tokenizer import check_tokenizer
from llm_engine.checkpoint.source.hub import PART_SUFFIX, SizeCheck, download_files, repository_files
from llm_engine.checkpoint.tensors import FLOAT_DTYPES
from llm_engine.spec.errors import StartError

_PIECE_BYTES = 1 << 20


def download_gguf(
    repository: str, wanted: str, revision: str | None, check_size: SizeCheck, needs_tokenizer: bool
) -> Path:
    """Download the model of the type `wanted`, and return its first file."""
    sizes = repository_files(repository, revision)
    parts = split_parts(choose_model(repository, gguf_models(sizes, wanted), wanted))
    if missing := [part for part in parts if part not in sizes]:
        raise StartError(f"{repository} is incomplete: it has no file {missing[0]}; choose another type")
    headers = [_remote_header(repository, revision, part, sizes[part]) for part in parts]
    model = describe_headers(f"{repository}/{parts[0]}", headers)
    if needs_tokenizer:
        check_tokenizer(Metadata(f"{repository}/{parts[0]}", headers[0].metadata))
    tensors = model.tensors.values()
    settings = model.settings
    if any(tensor.type not in FLOAT_DTYPES for tensor in tensors):
        settings = settings | {"quantization_config": {"quant_method": "gguf"}}  # it cannot be made smaller
    check_size(sum(map(_least_bytes, tensors)), settings)
    return download_files(repository, revision, parts) / parts[0]


def _least_bytes(tensor: StoredTensor) -> int:
    """Return what a tensor takes in memory once it is packed, or in 16 bits if it is not quantised."""
    if tensor.type in FLOAT_DTYPES:
        return 2 * prod(tensor.shape)
    return prod(tensor.shape[:-1]) * BLOCK_TYPES[tensor.type].format.row_bytes(tensor.shape[-1])


def _remote_header(repository: str, revision: str | None, file: str, file_bytes: int) -> Header:
    """Read the beginning of a file on the hub, and stop soon after its header, whose length nothing states."""
    url = hf_hub_url(repository, file, revision=revision)
    name = f"{repository}/{file}"
    headers = build_hf_headers() | {"Range": f"bytes=0-{MAX_HEADER_BYTES - 1}"}
    request = get_session().stream(
        "GET", url, headers=headers, follow_redirects=True, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
    )
    with request as response, NamedTemporaryFile(buffering=0, suffix=PART_SUFFIX) as beginning:
        hf_raise_for_status(response)
        next_attempt_bytes = _PIECE_BYTES
        for piece in response.iter_bytes(_PIECE_BYTES):
            beginning.write(piece)
            if beginning.tell() >= next_attempt_bytes:
                next_attempt_bytes *= 2
                with suppress(HeaderCutShort):
                    return read_header(Path(beginning.name), name, file_bytes)
        return read_header(Path(beginning.name), name, file_bytes)
