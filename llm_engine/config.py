"""What the user asks of an engine, and what that resolves to for one model on one machine."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from llm_engine.cache.layout import KVCacheDType, KVLayout
from llm_engine.layers.graph import Decoder
from llm_engine.layers.parts import Shard
from llm_engine.spec.formats import DType, WeightFormat
from llm_engine.spec.images import Vision
from llm_engine.spec.pooling import Pooling
from llm_engine.spec.sampling import TokenRules

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Backend = Literal["cpu", "reference", "triton", "flash"]
InstructionSet = Literal[
    "avx512-bf16-vnni", "avx512-bf16", "avx512-vnni", "avx512", "avx2-vnni", "avx2",
    "neon-bf16-i8mm", "neon-bf16-dot", "neon-bf16", "neon-i8mm", "neon-dot", "neon", "generic",
]  # fmt: skip
Recipe = Literal["int8", "int4"]
Quantization = Literal["none", Recipe]
Task = Literal["generate", "embed", "rerank"]
SPECULATION_MODES = ("auto", "off", "ngram")  # Any other value of `--speculate` names a draft model.


@dataclass(frozen=True)
class EngineOptions:
    """The user's choices. Where one is None, the planner chooses from the model and the machine."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    attention_backend: Backend | None = None
    max_model_len: int | None = None
    token_budget: int | None = None
    max_num_seqs: int | None = None
    num_blocks: int | None = None
    gpu_memory_utilization: float = 0.9
    prefix_cache: bool = True
    prefill_tp: int = 1
    decode_tp: int = 1
    kv_cache_dtype: KVCacheDType = "auto"
    quantization: Quantization = "none"
    tokenizer: str | None = None  # a hub id or a folder, in place of the model's own
    enforce_eager: bool = False
    speculate: str = "auto"
    draft_quantization: Quantization = "none"
    memory: str | int | None = None  # the most that the cluster may take of a host's memory, such as "8GiB"
    instruction_set: InstructionSet | None = None
    lora: tuple[str, ...] = ()  # each is NAME=PATH
    max_images: int = 100  # in one request. With 0, only the text model is loaded.


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter is served under a name, and known to the engine by its content alone."""

    name: str
    source: str  # the folder or the hub id that it was read from
    id: str  # names the content, of which the disk cache holds a copy
    rank: int  # the highest among its matrices


@dataclass(frozen=True)
class EngineConfig:
    """The planner resolves this config once, and it goes as JSON to the router and to every worker."""

    model: str  # as the user named it
    folder: str  # the checkpoint's files, or its first GGUF file
    weights_id: str  # names the content of the weights
    weight_dtype: DType  # as the weights are held in memory
    decoder: Decoder | None  # None: the model runs through Transformers
    layout: KVLayout  # its dtype is the engine's
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    device: Literal["cpu", "cuda"]
    backend: Backend
    arithmetic: str  # the backend's instructions and kernel version
    fingerprint: str  # equal fingerprints give equal KV for equal tokens
    max_model_len: int  # prompt and output together; always fits the pool
    token_budget: int
    max_num_seqs: int
    num_blocks: int  # usable blocks; the pool has the null block besides
    prefix_cache: bool = True
    # These are by the field names of `Sampling`, but for `min_length`, which is a `min_tokens` that counts the prompt.
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    token_rules: TokenRules | None = None
    stop_strings: tuple[str, ...] = ()  # They end an answer as the end tokens do.
    notes: tuple[str, ...] = ()  # what the user should be told at start
    prefill_tp: int = 1  # the ranks of each prefill worker
    decode_tp: int = 1
    shard: Shard = field(default_factory=Shard)  # the whole model, but in the config that a rank derives for itself
    # The format of each whole matrix that is quantised, by its name in the `Decoder`. Others are in `weight_dtype`.
    weight_formats: dict[str, WeightFormat] = field(default_factory=dict)
    quantization: str = "none"  # what users are told of those formats, such as "int4"
    quantizer_version: int | None = None  # set if the checkpoint holds floats, which `--quantization` quantises
    weight_bytes: int = 0  # what the whole model's weights take in memory
    tokenizer: str | None = None  # as the user named it, if it is not the model's own
    tokenizer_folder: str | None = None  # its files
    enforce_eager: bool = False  # Decode steps on a GPU launch their kernels one by one, and not as CUDA graphs.
    ranks_per_gpu: int = 1  # Each has a KV pool of its own.
    share_weights: bool = False  # The ranks on a GPU map one copy of the weights.
    speculate: bool = False  # Decode steps verify drafts.
    draft: "EngineConfig | None" = None  # the draft model, which drafts beside the suffix index
    store_bytes: int | None = None  # the largest default size of a store in this host's memory
    planned_bytes: int = 0  # what the workers that were planned for take of their host, with full pools
    has_fixed_pool: bool = False  # It is on a GPU, or the user has set its size.
    gpu_blocks: dict[str, int] = field(default_factory=dict)  # `num_blocks` for each GPU of the host, by its id
    own_fingerprint: str | None = None  # of this host alone, where `fingerprint` is that of a cluster of several
    pooling: Pooling | None = None  # set for an embedding model and for a reranker
    vision: Vision | None = None  # set for a model that takes images
    max_images: int = 0  # in one request
    adapters: tuple[Adapter, ...] = ()  # those that are served at the start, each under its name
    default_adapter: Adapter | None = None  # the one that `--model` named, in which case `model` is its base

    @property
    def name(self) -> str:
        """What `--model` named."""
        return self.default_adapter.name if self.default_adapter else self.model

    @property
    def task(self) -> Task:
        if self.pooling is None:
            return "generate"
        return "rerank" if self.pooling.head else "embed"

    @property
    def gives_logits(self) -> bool:
        """Whether the model ends with a language model's head. If not, it gives its last hidden states."""
        return self.pooling is None or self.pooling.head == "logits"

    @property
    def is_encoder(self) -> bool:
        return not self.layout.caches

    @property
    def all_adapters(self) -> tuple[Adapter, ...]:
        return (self.default_adapter, *self.adapters) if self.default_adapter else self.adapters

    @property
    def graph(self) -> Decoder:
        """The decoder of a model that does not run through Transformers."""
        assert self.decoder is not None, "this model runs through Transformers"
        return self.decoder

    @property
    def deep_image_planes(self) -> dict[int, int]:
        """The plane of an image's embeddings that is added to the residual stream after a sublayer, by its index."""
        last_of_layer = {each.branches[0].operation.layer: index for index, each in enumerate(self.graph.sublayers)}
        return {last_of_layer[layer]: 1 + layer for layer in range(self.vision.deep_layers if self.vision else 0)}

    @property
    def path(self) -> Literal["tuned", "torch", "fallback"]:
        """The path says what runs the model: the compiled CPU kernels, our decoder in torch, or Transformers."""
        if self.decoder is None:
            return "fallback"
        return "tuned" if self.backend == "cpu" else "torch"

    @property
    def least_blocks(self) -> int:
        """The size to which a pool may shrink while it serves. It still holds any request that is accepted."""
        if self.has_fixed_pool or not self.num_blocks:
            return self.num_blocks
        tokens = self.max_model_len
        return self.layout.peak_blocks(tokens) + self.layout.step_blocks(tokens, self.token_budget)

    def on_gpus(self, gpu_ids: Collection[str]) -> "EngineConfig":
        """Return the config of a worker on these GPUs, with the largest pool that each of them holds."""
        sizes = (self.gpu_blocks.get(gpu_id, self.num_blocks) for gpu_id in gpu_ids)
        return replace(self, num_blocks=min(sizes, default=self.num_blocks))

    @property
    def kv_shards(self) -> int:
        """Return into how many chunks the store splits the KV heads, so that every rank has whole chunks."""
        return math.lcm(*(min(degree, self.layout.kv_heads) for degree in (self.prefill_tp, self.decode_tp)))
