"""LoRA adapters that PEFT makes for the tests, and PEFT's own output as the independent answer."""

import atexit
import json
import shutil
import tempfile
import warnings
from functools import cache
from pathlib import Path

import psutil

from llm_engine.disk_cache import cache_folder

# Ranks and targets differ, so that a batch mixes entries of every size. No rank of the last fills a vector.
EVERY_LAYER = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
QUERY_AND_VALUE = {"r": 8, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"], "use_rslora": True, "seed": 1}
PATTERNS = {
    "r": 3,
    "lora_alpha": 5,
    "target_modules": ["k_proj", "v_proj", "o_proj", "up_proj", "down_proj"],
    "layers_to_transform": [1],
    "rank_pattern": {"v_proj": 21, r"layers\.1\.mlp\.down_proj": 1},
    "alpha_pattern": {"v_proj": 30, "up_proj": 2.5},
    "seed": 2,
    "dtype": "bfloat16",
}


def peft_adapter(base, **settings) -> Path:
    """A random adapter for the checkpoint in `base`. It is shared, so copy it before altering it.

    `seed` and `dtype` are taken besides the settings of PEFT's `LoraConfig`.
    """
    return _peft_adapter(str(base), json.dumps(settings or EVERY_LAYER))


def peft_logprobs(base, adapter, token_ids):
    """[len(token_ids), vocab] in float32, of the base model alone if `adapter` is None."""
    import torch

    with torch.inference_mode():
        return _model(str(base), adapter)(torch.tensor([list(token_ids)])).logits[0].log_softmax(-1).numpy()


def peft_greedy(base, adapter, token_ids, n):
    output = []
    for _ in range(n):
        output.append(int(peft_logprobs(base, adapter, [*token_ids, *output])[-1].argmax()))
    return output


def adapter_files(adapter_id, *pids):
    """The adapter's files that are in the disk cache, or that one of these processes still has open or mapped."""
    paths = [str(path) for path in (cache_folder() / "adapters").glob("*")]
    for process in map(psutil.Process, pids):
        paths += [each.path for each in (*process.open_files(), *process.memory_maps())]
    return {path for path in paths if adapter_id in path}


def _base(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32", attn_implementation="eager")


@cache
def _model(base, adapter):
    from peft import PeftModel

    return (PeftModel.from_pretrained(_base(base), adapter) if adapter else _base(base)).eval()


@cache
def _peft_adapter(base, settings_json):
    import torch
    from peft import LoraConfig, get_peft_model

    settings = json.loads(settings_json)
    generator, dtype = torch.Generator().manual_seed(settings.pop("seed", 0)), settings.pop("dtype", "float32")
    folder = Path(tempfile.mkdtemp(prefix="adapter-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = get_peft_model(_base(base), LoraConfig(**settings))
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.copy_(0.4 * torch.randn(parameter.shape, generator=generator) * parameter.shape[-1] ** -0.5)
        model.to(getattr(torch, dtype)).save_pretrained(folder)
    return folder
