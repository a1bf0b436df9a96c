"""The Python API on a GPU, from the trial that measures a step to the replies."""

import pytest
import torch

from clusterctl import LLM
from tests.support.checkpoints import tiny_checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


def test_in_float32_it_gives_the_cpus_tokens_cold_and_cached(caplog):
    prompts = [list(range(3, 3 + length)) for length in (1, 40, 300)]

    def generate(device):
        with LLM(tiny_checkpoint(), device=device, num_blocks=200, max_num_seqs=8, speculate="off") as llm:
            options = {"temperature": 0}, {"temperature": 0.9, "top_p": 0.9, "seed": 1, "n": 2}
            replies = [reply for each in options for reply in llm.generate(prompts, max_tokens=20, **each)]
        assert replies[-1].usage.cached_tokens > 0
        return [sample.token_ids for reply in replies for sample in reply.samples]

    assert generate("cuda") == generate("cpu")
    assert "more slowly" not in caplog.text and "failed its check" not in caplog.text
