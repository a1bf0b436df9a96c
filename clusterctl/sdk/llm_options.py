"""The names of `LLM`'s keyword arguments, and what to write in place of one that it lacks."""

import difflib
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from clusterctl.errors import UsageError
from clusterctl.launch.options import UpOptions
from clusterctl.launch.other_servers import UP, our_flag
from llm_engine.config import EngineOptions

_DEGREES = ("tp", "prefill_tp", "decode_tp", "tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
_OWN_NAMES = ("chat_template", "tool_call_parser", "allowed_media_domains")
_NAMES = {*_OWN_NAMES, *(field.name for field in fields(EngineOptions))}.difference(_DEGREES)
_VLLM_REMEDIES = {
    "trust_remote_code": "a checkpoint's own code is never run, so leave it out",
    "seed": "give `seed` to each call, or in its SamplingParams",
    "allowed_local_media_path": "give each local image as a pathlib.Path, which needs no option",
    "max_lora_rank": "nothing is set aside for a rank, so leave it out",
}


def checked_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options for the engine, or raise UsageError. A degree of parallelism of 1 asks for nothing."""
    options = {name: value for name, value in given.items() if not (name in _DEGREES and value == 1)}
    for name in options:
        if name not in _NAMES:
            raise UsageError(f"LLM has no option {name!r}; {_remedy(name)}")
    return options


def _remedy(name: str) -> str:
    ours = (our_flag(name, UP) or name).removeprefix("--").replace("-", "_")
    if ours in _NAMES:
        return f"its counterpart here is {ours}"
    if ours in UpOptions.__struct_fields__:
        return f"it is one worker in this process, so use Cluster({ours}=...) and its client()"
    if name in _VLLM_REMEDIES:
        return _VLLM_REMEDIES[name]
    close = difflib.get_close_matches(name, _NAMES, n=1, cutoff=0.7)
    return f"did you mean {close[0]}?" if close else "help(clusterctl.LLM) lists them"
