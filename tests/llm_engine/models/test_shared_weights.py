"""Workers share one copy of the weights, whichever of them dies. On a CPU, a memfd stands for the GPU's memory."""

import mmap
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch

from llm_engine.backends.torch import shared_weights
from llm_engine.backends.torch.linear import FloatMatrix
from llm_engine.backends.torch.shared_weights import SharedWeights
from llm_engine.config import EngineOptions
from llm_engine.core import gpu_memory
from llm_engine.core.loader import load_model
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning import machine
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import StartError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.stepping import model_logprobs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs abstract sockets")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
WEIGHTS = [torch.arange(15.0).view(3, 5), torch.arange(7, dtype=torch.uint8), torch.ones(2, 3, dtype=torch.bfloat16)]
HOLDER = """
import sys, msgspec
from llm_engine.core.loader import load_model
from llm_engine.backends.torch.linear import FloatMatrix
from llm_engine.parallel.cores import CoreShare
from llm_engine.config import EngineConfig
model = load_model(msgspec.json.decode(sys.argv[1], type=EngineConfig), CoreShare(1))
print(model._weights.is_first, flush=True)
sys.stdin.read()
"""


class HostMemory:
    name = str(uuid.uuid4())

    def __init__(self, size_bytes=4096):
        self._size_bytes = size_bytes

    def create(self):
        os.ftruncate(descriptor := os.memfd_create("weights"), self._size_bytes)
        return descriptor

    def map(self, descriptor):
        return torch.frombuffer(mmap.mmap(descriptor, self._size_bytes), dtype=torch.uint8)

    def seal(self, mapped):
        pass


def join(weights=WEIGHTS, key="weights"):
    store = SharedWeights(HostMemory(), key)
    placed = [store.place(each.clone()) for each in weights]
    store.finish()
    assert all(map(torch.equal, placed, weights))
    return store, placed


def test_the_copy_outlives_its_maker_and_ends_with_its_last_user():
    (first, _), (second, seen_by_second) = join(), join()
    first.close()
    third, seen_by_third = join()
    assert (first.is_first, second.is_first, third.is_first) == (True, False, False)
    for tensor in seen_by_second:
        tensor.zero_()
    assert not any(tensor.any() for tensor in seen_by_third)
    second.close()
    third.close()
    with closing(join()[0]) as fourth:
        assert fourth.is_first


def test_a_worker_waits_for_the_first_and_takes_over_if_that_one_fails():
    failing = SharedWeights(HostMemory(), "weights")
    failing.place(torch.zeros(3, 5))
    with ThreadPoolExecutor(2) as threads:
        waiting = [threads.submit(join) for _ in range(2)]
        with pytest.raises(TimeoutError):
            waiting[0].result(0.1)
        failing.close()
        stores = [each.result()[0] for each in waiting]
    assert sorted(store.is_first for store in stores) == [False, True]
    for store in stores:
        store.close()


def test_a_tensor_that_differs_or_does_not_fit_stays_private(caplog):
    with closing(join()[0]), closing(join([-WEIGHTS[0], *WEIGHTS[1:], torch.ones(5000)])[0]) as second:
        assert not second.is_first and "differ from the GPU's shared copy" in caplog.text
        with closing(join(key="other weights")[0]) as other:
            assert other.is_first


def test_a_worker_whose_driver_refuses_keeps_its_own_weights(monkeypatch, caplog):
    def refuse(self):
        raise OSError("cuMemCreate failed")

    monkeypatch.setattr(shared_weights, "CudaMemory", HostMemory)
    monkeypatch.setattr(HostMemory, "create", refuse)
    config = SimpleNamespace(share_weights=True, weights_id="", fingerprint="", weight_bytes=1)
    for _ in range(2):  # The first must not leave the second waiting at its socket.
        with shared_weights.loading_weights(config) as store:
            assert store.place(WEIGHTS[0]) is WEIGHTS[0]
    assert caplog.text.count("its own copy") == 2


def test_stacked_parts_are_shared_once():
    fused_linear = pytest.importorskip("llm_engine.backends.cuda.linear")
    parts = [FloatMatrix(torch.randn(rows, 16)) for rows in (6, 2)]
    with closing(SharedWeights(HostMemory(), "stacked")) as store:
        fused = fused_linear.FusedLinear.of(parts, [None, None], torch.float32, store)
        assert store._offset == 512
        assert [part.weights.data_ptr() - store._bytes.data_ptr() for part in fused.parts] == [0, 6 * 16 * 4]
        torch.testing.assert_close(fused.multiply(torch.eye(16)).T, torch.cat([part.weights for part in parts]))


def logprobs(model, config):
    return model_logprobs(model, config, [list(range(3, 40))], 36)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "quantization"), [("qwen2", "none"), ("llama", "int4"), ("gpt2", "none")])
def test_models_on_shared_weights_answer_as_on_their_own(family, quantization, monkeypatch, caplog):
    monkeypatch.setattr(shared_weights, "CudaMemory", HostMemory)
    options = {"device": "cpu", "attention_backend": "reference", "quantization": quantization, "num_blocks": 32}
    config = plan_engine(EngineOptions(str(tiny_checkpoint(family)), max_model_len=300, max_num_seqs=4, **options))
    own, first, second = (
        load_model(replace(config, share_weights=share), CoreShare(1)) for share in (False, True, True)
    )
    first.close()
    with closing(own), closing(second):
        np.testing.assert_allclose(logprobs(second, config), logprobs(own, config), atol=1e-5)
        assert second._weights._offset > 0.9 * config.weight_bytes and not second._weights.is_first
        assert "differ" not in caplog.text
        before = own.progress
        gpu_memory.run_largest_steps(own, config)
        assert own.progress - before == 2 * len(config.layout.caches)


def test_what_another_process_takes_during_the_trial_is_not_counted_as_a_steps(monkeypatch):
    options = {"device": "cpu", "attention_backend": "reference", "max_model_len": 20, "max_num_seqs": 2}
    config, gib = plan_engine(EngineOptions(str(tiny_checkpoint()), num_blocks=4, **options)), 1 << 30
    free_bytes = iter([70 * gib, 20 * gib])
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (next(free_bytes), 80 * gib))
    for name in ("memory_reserved", "max_memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda: gib)
    assert gib < gpu_memory._measure(config, 0) <= 3 * gib


def test_smaller_weights_are_not_promised_to_fit_where_the_measured_step_is_too_large(monkeypatch):
    monkeypatch.setattr(machine, "find_gpus", lambda: [machine.Gpu("test", 9, 8 << 30, 8 << 30)])
    with pytest.raises(StartError, match="does not fit in GPU memory") as refusal:
        plan_engine(EngineOptions(str(tiny_checkpoint()), device="cuda"), measure=lambda *_: [9 << 30])
    assert "would make it fit" not in str(refusal.value)


@pytest.mark.gpu
@needs_gpu
def test_on_a_gpu_the_copy_survives_the_killing_of_each_worker(caplog):
    folder = tiny_checkpoint("llama", "bfloat16", hidden_size=1024, intermediate_size=8192, num_hidden_layers=8)
    options = EngineOptions(str(folder), device="cuda", num_blocks=200, max_num_seqs=4)
    config = plan_engine(options, workers=2 * torch.cuda.device_count(), measure=gpu_memory.measure_worker_bytes)
    assert config.share_weights
    with closing(load_model(replace(config, share_weights=False), CoreShare(1))) as own:
        expected = logprobs(own, config)

    command = [sys.executable, "-c", HOLDER, msgspec.json.encode(config).decode()]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as maker:
        assert maker.stdout.readline() == "True\n"
        allocated = torch.cuda.memory_allocated()
        survivor = load_model(config, CoreShare(1))
        assert torch.cuda.memory_allocated() - allocated < config.weight_bytes / 2
        maker.kill()
    with closing(survivor):
        np.testing.assert_array_equal(logprobs(survivor, config), expected)
        replacement = load_model(config, CoreShare(1))
    del survivor
    with closing(replacement):
        assert not replacement._weights.is_first and not caplog.text
        np.testing.assert_array_equal(logprobs(replacement, config), expected)
