"""What every attention backend and its pool must do."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

from llm_engine.backends.cpu import host
from llm_engine.backends.cpu.host import host_arithmetic
from llm_engine.backends.torch import int8_kv as int8
from llm_engine.backends.torch.attention.base import open_attention
from llm_engine.cache.layout import KVLayout, Roi
from llm_engine.cache.spec import KV
from llm_engine.config import EngineOptions
from llm_engine.parallel.cores import CoreShare
from llm_engine.planning.plan import plan_engine
from tests.support.checkpoints import tiny_checkpoint
from tests.support.flash_double import install_flash_double
from tests.support.stepping import Tables, steps

pytestmark = [pytest.mark.slow, pytest.mark.full_tiles]
HEADS, KV_HEADS, HEAD_DIM, WINDOW, SCALE = 6, 3, 24, 8, 0.3
# Groups of two layers: (1, 4) full, (0, 2) window, (3,) window and padded.
WINDOWS = (WINDOW, None, WINDOW, WINDOW, None)
TOLERANCES = {"float32": 2e-5, "bfloat16": 4e-2, "float16": 5e-3}
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


class Case(NamedTuple):
    backend: str
    device: str
    dtype: str
    kv_cache_dtype: str = "auto"


CASES = [
    *(Case(backend, "cpu", dtype) for backend in ("reference", "cpu") for dtype in TOLERANCES),
    *(Case(backend, "cpu", "float32", "int8") for backend in ("reference", "cpu")),
    Case("reference", "cuda", "float32"),
    *(Case("triton", "cuda", dtype) for dtype in TOLERANCES),
    *(Case("flash", device, dtype) for device in ("cpu", "cuda") for dtype in ("bfloat16", "float16")),
]


class Rig:
    """A backend with random queries, keys and values for some sequences."""

    def __init__(self, config, lengths):
        self.config, self.layout, self.lengths = config, config.layout, lengths
        self.backend = open_attention(config, HEADS, CoreShare(2))
        self.tables = Tables(config, len(lengths), max(lengths))
        self.dtype = getattr(torch, self.layout.dtype)
        generator = torch.Generator().manual_seed(0)
        self.q, self.k, self.v = (  # [layers, sequences, tokens, heads, head_dim]
            torch.randn(len(WINDOWS), len(lengths), max(lengths), heads, HEAD_DIM, generator=generator).to(self.dtype)
            for heads in (HEADS, KV_HEADS, KV_HEADS)
        )

    def close(self):
        self.backend.close()

    def step(self, spans, cap=None):
        """[layers, tokens, heads, head_dim]"""
        self.backend.begin(self.tables.batch(spans))
        outputs = []
        for layer in range(len(WINDOWS)):
            q, k, v = (
                torch.cat([each[layer, row, span.start : span.stop] for row, span in spans.items()])
                for each in (self.q, self.k, self.v)
            )
            output = self.backend.attend(layer, *(each.to(self.config.device) for each in (q, k, v)), SCALE, cap)
            assert (output.shape, output.dtype) == (q.shape, q.dtype)
            outputs.append(output.cpu().double())
        return torch.stack(outputs)

    def check_step(self, spans, cap=None):
        expected = torch.stack(
            [
                torch.cat([self._dense(layer, row, span, cap) for row, span in spans.items()])
                for layer in range(len(WINDOWS))
            ]
        )
        torch.testing.assert_close(self.step(spans, cap), expected, rtol=0, atol=TOLERANCES[self.layout.dtype])

    def _dense(self, layer, row, span, cap):
        q = self.q[layer, row, span.start : span.stop].double().transpose(0, 1)
        held = self.k[layer, row], self.v[layer, row]
        if self.layout.int8:
            held = int8.dequantize(int8.quantize(*held))
        k, v = (each.double().repeat_interleave(HEADS // KV_HEADS, 1).transpose(0, 1) for each in held)
        scores = q @ k.mT * SCALE
        if cap:
            scores = cap * torch.tanh(scores / cap)
        mask = torch.full(scores.shape[1:], -torch.inf)
        for index, position in enumerate(span):
            mask[index, max(0, position + 1 - (WINDOWS[layer] or position + 1)) : position + 1] = 0
        return ((scores + mask).softmax(-1) @ v).transpose(0, 1)

    def payload(self, row, roi, heads=range(KV_HEADS)):
        """The bytes that the pool should hold, straight from the inputs."""
        layers = list(self.layout.groups[roi.group].layers)
        held = self.k[layers, row], self.v[layers, row]
        both = torch.stack(tuple(int8.quantize(*held) if self.layout.int8 else held), dim=1)
        part = both[:, :, roi.start : roi.end, heads.start : heads.stop].transpose(2, 3)
        return part.contiguous().view(torch.uint8).numpy().tobytes()

    def read(self, row, roi, heads=range(KV_HEADS)):
        out = bytearray(self.layout.roi_bytes(roi, len(heads)))
        return self.backend.kv.read(roi.group, self.slots(row, roi), heads, memoryview(out)), bytes(out)

    def write(self, row, roi, data, heads=range(KV_HEADS)):
        self.backend.kv.write(roi.group, self.slots(row, roi), heads, memoryview(data))

    def slots(self, row, roi):
        return self.tables.slots(row, roi.group, range(roi.start, roi.end))


@pytest.fixture(
    params=[pytest.param(case, id="-".join(case), marks=ON_GPU if case.device == "cuda" else ()) for case in CASES]
)
def rig(request, monkeypatch):
    backend, device, dtype, kv_cache_dtype = request.param
    if backend == "flash" and device == "cpu":
        install_flash_double(monkeypatch)
    elif backend == "flash":
        pytest.importorskip("flash_attn")
    config = replace(
        plan_engine(EngineOptions(str(tiny_checkpoint()), device="cpu", token_budget=1024, max_model_len=1024)),
        decoder=None,
        layout=KVLayout(
            tuple(KV(KV_HEADS, HEAD_DIM, window) for window in WINDOWS),
            dtype,
            256 if backend == "flash" else 16,
            kv_cache_dtype == "int8",
        ),
        weight_dtype=dtype,
        device=device,
        backend=backend,
        num_blocks=40 if backend == "flash" else 360,
    )
    with ExitStack() as stack:
        yield lambda *lengths: stack.enter_context(
            closing(Rig(replace(config, arithmetic=host_arithmetic(dtype, dtype)), lengths))
        )


@pytest.mark.parametrize("cap", [None, 1.5])
def test_chunks_of_several_sequences_match_dense_attention(rig, cap):
    subject = rig(300, 1, 75)
    for spans in steps(subject.lengths, 70):
        subject.check_step(spans, cap)


def test_single_tokens_beside_a_prompt_match_across_the_edge_of_a_page(rig):
    subject = rig(270, 60)
    subject.step({0: range(254)})
    for step, position in enumerate(range(254, 266)):
        subject.check_step({0: range(position, position + 1), 1: range(5 * step, 5 * step + 5)})


@pytest.mark.parametrize("chunk", [1, 3, 3 * WINDOW])
def test_a_token_sees_its_window_and_not_one_position_more(rig, chunk):
    subject, marked = rig(3 * WINDOW), 5
    subject.q.zero_()
    subject.v.zero_()
    subject.v[:, :, marked] = 1
    outputs = torch.cat([subject.step(spans) for spans in steps(subject.lengths, chunk)], dim=1)
    for output, window in zip(outputs, WINDOWS, strict=True):
        seen_by = output[:, 0, 0].nonzero().flatten().tolist()
        assert seen_by == list(range(marked, marked + window if window else 3 * WINDOW))


def test_what_lies_outside_a_sequence_does_not_reach_it(rig):
    subject = rig(20)
    everywhere = np.arange((subject.config.num_blocks + 1) * subject.layout.block_size, dtype=np.int32)
    all_nan = b"\xff" * subject.layout.roi_bytes(Roi(0, 0, len(everywhere)), KV_HEADS)
    subject.backend.kv.write(0, everywhere, range(KV_HEADS), memoryview(all_nan))
    for spans in steps(subject.lengths, 7):
        subject.check_step(spans)


@pytest.mark.parametrize("heads", [range(KV_HEADS), range(1, 2), range(1, 3)])
def test_reading_gives_the_bytes_of_a_chunk(rig, heads):
    subject = rig(70, 9)
    subject.step({0: range(70), 1: range(9)})
    for roi in subject.layout.needed_rois(70):
        assert subject.read(0, roi, heads) == (True, subject.payload(0, roi, heads))


def test_a_sequence_goes_on_from_its_window_written_by_another_thread(rig):
    subject = rig(340)
    with torch.inference_mode(), ThreadPoolExecutor(1) as other:
        for roi in subject.layout.needed_rois(330):
            for heads in (range(2, 3), range(2)):
                other.submit(subject.write, 0, roi, subject.payload(0, roi, heads), heads).result()
        subject.check_step({0: range(330, 340)})


def test_writing_skips_the_tokens_without_a_slot(rig):
    subject, roi = rig(20, 20), Roi(1, 0, 20)
    subject.step({0: range(20)})
    slots = subject.slots(0, roi)
    slots[:12] = -1
    subject.backend.kv.write(roi.group, slots, range(KV_HEADS), memoryview(subject.payload(1, roi)))
    kept, written = Roi(1, 0, 12), Roi(1, 12, 20)
    assert subject.read(0, kept)[1] == subject.payload(0, kept)
    assert subject.read(0, written)[1] == subject.payload(1, written)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_reading_reports_a_value_that_is_not_finite(rig, value):
    subject, roi = rig(20), Roi(0, 0, 20)
    subject.v[4, 0, 17, 2, 5] = value
    subject.write(0, roi, subject.payload(0, roi))
    assert not subject.read(0, roi)[0]
    assert subject.read(0, Roi(0, 0, 17))[0]


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("kind", ["k", "v"])
def test_a_step_that_stores_a_value_that_is_not_finite_is_found_out(rig, kind, value):
    subject = rig(20)
    getattr(subject, kind)[4, 0, 17, 2, 23] = value
    subject.step({0: range(20)})
    assert not subject.read(0, Roi(0, 0, 20))[0]
    assert subject.read(0, Roi(0, 0, 17))[0]


@pytest.mark.slow
@pytest.mark.parametrize("rig", [Case("cpu", "cpu", "bfloat16", "int8")], indirect=True, ids="-".join)
@pytest.mark.parametrize("isa", host.VARIANTS, ids=lambda isa: isa.name)
def test_the_tiles_of_every_instruction_set_read_int8_pages(rig, isa, monkeypatch):
    """They are compiled without the set's own instructions where that can be done, so that any host can run them."""
    if isa.dot and not host.host_features() >= set(isa.features):
        pytest.skip(f"this host lacks {isa.name}")
    monkeypatch.setattr(host, "VARIANTS", (isa if isa.dot else replace(isa, features=()),))
    whole, chunked = rig(300), rig(300)
    assert whole.config.arithmetic == isa.arithmetic
    whole.check_step({0: range(300)})
    outputs = torch.cat([chunked.step(spans) for spans in steps(chunked.lengths, 23)], dim=1)
    assert torch.equal(outputs, whole.step({0: range(300)}))
    assert whole.read(0, Roi(0, 0, 64)) == (True, whole.payload(0, Roi(0, 0, 64)))


@pytest.mark.parametrize(("head_dim", "run"), [(64, 64), (24, 8), (70, 2), (256, 128), (7, 1)])
def test_int8_rows_are_as_the_stored_format_says(head_dim, run):
    exact = np.random.default_rng(0).normal(size=(2, 50, head_dim)).astype(np.float32)
    exact[0, :, 3] *= 40  # Keys have outlier channels.
    exact[:, 0] = 0
    sylvester = np.array([[(-1) ** (i & j).bit_count() for j in range(run)] for i in range(run)]) / run**0.5
    turned = np.stack([exact[0] @ np.kron(np.eye(head_dim // run), sylvester), exact[1]])
    rows = int8.quantize(*torch.from_numpy(exact))
    codes, scales = rows.numpy()[..., :head_dim], rows.numpy()[..., head_dim:].copy().view("<f4")
    np.testing.assert_allclose(scales, np.abs(turned).max(-1, keepdims=True) / 127, rtol=1e-5, atol=1e-20)
    assert (np.abs(codes * scales - turned) <= 0.501 * scales).all()
    error = np.sqrt(((int8.dequantize(rows).numpy() - exact) ** 2).mean(-1, keepdims=True))
    assert (error <= 0.501 * scales).all()


def test_a_copied_block_holds_the_same_values(rig):
    subject, roi = rig(16, 16), Roi(0, 0, 16)
    subject.step({0: range(16), 1: range(16)})
    subject.backend.kv.copy_block(*subject.tables.blocks[:, 0, 0].tolist())
    assert subject.read(1, roi)[1] == subject.read(0, roi)[1] == subject.payload(0, roi)
