"""Define every option of `up` once. The flags, the config file's keys and `Cluster`'s arguments all come from here."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal, get_args, get_origin

from msgspec import Meta, Struct
from msgspec.structs import fields

from clusterctl.launch.state import DEFAULT_NAME
from llm_engine.cache.layout import KVCacheDType
from llm_engine.config import DEFAULT_MODEL, Backend, EngineOptions, InstructionSet, Quantization
from llm_engine.spec.durations import EXAMPLES, parse_duration
from llm_engine.spec.objectives import Objectives


@dataclass(frozen=True)
class TimeRule:
    """The times that one flag takes, in seconds."""

    allows_zero: bool = False
    max_s: float = 1e7

    def read(self, value: object) -> float:
        """Return the time in seconds, or raise ValueError with the remedy."""
        if isinstance(value, timedelta):
            value = f"{value.total_seconds():f}s"
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise ValueError(f"write a time such as {EXAMPLES}")
        time = parse_duration(value)
        if not (0 < time <= self.max_s or (time == 0 and self.allows_zero)):
            least = "0 or more" if self.allows_zero else "above 0"
            raise ValueError(f"give a time that is {least}, and at most {self.max_s:,.0f} seconds")
        return time


def flag(panel: str, metavar: str | None, description: str) -> Meta:
    """Describe a field for `--help`, where `panel` is the heading that it stands under."""
    return Meta(description=description, extra={"panel": panel, "metavar": metavar})


def time_flag(panel: str, description: str, allows_zero: bool = False) -> Meta:
    """Describe a field that holds seconds."""
    rule = TimeRule(allows_zero=allows_zero)
    return Meta(description=description, extra={"panel": panel, "metavar": "TIME", "time": rule})


def choices(annotation: object) -> tuple[str, ...]:
    """Return the words that a field allows, if it lists them."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(word for part in get_args(annotation) for word in choices(part))


Count = Annotated[int, Meta(ge=1, le=2**31)]
Degree = Annotated[int, Meta(ge=1, le=128)]
Workers = Annotated[int, Meta(ge=1, le=256)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Text = Annotated[str, Meta(min_length=1)]


class UpOptions(Struct, frozen=True, kw_only=True):
    """Each field is a key of the config file, an argument of `Cluster` and, but for `tenants`, a flag of `up`.

    Each model has its own of these records, in which only the MODEL_FIELDS differ. Times are in seconds.
    """

    name: Annotated[Text, flag("Options", "NAME", "Name the cluster, so that several can share a machine.")] = (
        DEFAULT_NAME
    )

    model: Annotated[
        Text,
        flag("Model", "ID|FOLDER|FILE", "Serve this hub model, folder, GGUF file or REPO:TYPE. Repeat it for several."),
    ] = DEFAULT_MODEL
    revision: Annotated[Text | None, flag("Model", "REV", "Use this branch, tag or commit of a hub model.")] = None
    tokenizer: Annotated[
        Text | None, flag("Model", "ID|FOLDER", "Use this tokenizer and its chat template in place of the model's.")
    ] = None
    device: Annotated[
        Literal["auto", "cpu", "cuda"],
        flag("Model", None, "Run on this device. With cuda, the workers share out the GPUs."),
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        flag("Model", None, "Use this data type for arithmetic and for the KV cache."),
    ] = "auto"
    quantization: Annotated[
        Quantization, flag("Model", None, "Quantise the weights at the first start, for less memory and faster decode.")
    ] = "none"
    kv_cache_dtype: Annotated[
        KVCacheDType, flag("Model", None, "Quantise the KV cache to int8, to hold about twice the tokens.")
    ] = "auto"
    attention_backend: Annotated[
        Backend | None, flag("Model", None, "Use this backend in place of the device's fastest.")
    ] = None
    instruction_set: Annotated[
        InstructionSet | None,
        flag("Model", "NAME", "Use these CPU instructions on every host, such as avx2, in place of each host's best."),
    ] = None
    speculate: Annotated[
        Text, flag("Model", "auto|off|ngram|MODEL", "Verify drafts of the next tokens, which changes no token.")
    ] = "auto"
    draft_quantization: Annotated[Quantization, flag("Model", None, "Quantise the draft model's weights.")] = "none"
    served_model_name: Annotated[
        tuple[Text, ...], flag("Model", "NAME", "Give the model this name in the APIs. Repeat it for several.")
    ] = ()
    lora: Annotated[
        tuple[Text, ...],
        flag("Model", "NAME=PATH", "Serve this LoRA adapter, a folder or a hub id, under NAME. Repeat it for several."),
    ] = ()
    chat_template: Annotated[Text | None, flag("Model", "FILE", "Use this Jinja template in place of the model's.")] = (
        None
    )
    tool_call_parser: Annotated[
        Text, flag("Model", "NAME", "Parse tool calls in this format, such as hermes, qwen3_coder or general.")
    ] = "auto"
    max_images: Annotated[
        int,
        Meta(ge=0, le=4096),
        flag("Model", "N", "Show the model at most N images of a request. With 0, load only its text model."),
    ] = EngineOptions.max_images

    prefill: Annotated[int, Meta(ge=0, le=128), flag("Workers", "N", "Start this many prefill workers.")] = 1
    decode: Annotated[int, Meta(ge=1, le=128), flag("Workers", "N", "Start this many decode workers.")] = 1
    tp: Annotated[Degree, flag("Workers", "N", "Split each worker into N ranks, by tensor parallelism.")] = 1
    prefill_tp: Annotated[Degree, flag("Workers", "N", "Override --tp for prefill workers.")] = 1
    decode_tp: Annotated[Degree, flag("Workers", "N", "Override --tp for decode workers.")] = 1
    disaggregate: Annotated[
        Literal["auto", "always", "never"],
        flag("Workers", None, "Choose when a prompt goes to a prefill worker. With auto, the objectives decide."),
    ] = "auto"
    routing: Annotated[
        Literal["cache-aware", "least-loaded", "round-robin"],
        flag("Workers", None, "Choose each request's workers by this policy."),
    ] = "cache-aware"
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None, flag("Workers", "N", "Let each worker use at most N cores.")
    ] = None
    memory: Annotated[
        Text | None, flag("Workers", "SIZE", "Let the cluster take at most this much of a host's memory, such as 8GiB.")
    ] = None
    idle_timeout: Annotated[
        float | None,
        time_flag("Workers", "Let a model sleep once idle for this long; 0 is never.", allows_zero=True),
    ] = None
    max_model_len: Annotated[
        Count | None, flag("Workers", "TOKENS", "Limit the length of a prompt and its output together.")
    ] = None
    token_budget: Annotated[
        Count | None,
        flag("Workers", "TOKENS", "Compute at most this many tokens in a step. Longer prompts are chunked."),
    ] = None
    max_num_seqs: Annotated[Count | None, flag("Workers", "N", "Batch at most N sequences on each worker.")] = None
    num_blocks: Annotated[Count | None, flag("Workers", "N", "Give each worker's KV cache N blocks.")] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), flag("Workers", "SHARE", "Let the workers take this share of a GPU's memory.")
    ] = 0.9
    enforce_eager: Annotated[bool, flag("Workers", None, "Run decode steps on a GPU without CUDA graphs.")] = False
    prefix_cache: Annotated[bool, flag("Workers", None, "Turn prefix caching on or off. It is on by default.")] = True

    ttft_slo: Annotated[
        float | None,
        time_flag("Objectives", "Keep a request's time to first token (TTFT) below this."),
    ] = None
    tpot_slo: Annotated[
        float | None,
        time_flag("Objectives", "Keep a request's mean gap between tokens (TPOT) below this."),
    ] = None
    itl_slo: Annotated[
        float | None,
        time_flag("Objectives", "Keep the mean of its slowest tenth of gaps (ITL) below this."),
    ] = None
    min_workers: Annotated[
        Workers | None,
        flag("Autoscaling", "N", "Keep at least N workers in all. The default is the number at the start."),
    ] = None
    max_workers: Annotated[
        Workers | None,
        flag("Autoscaling", "N", "Keep at most N workers in all. The default is the number at the start."),
    ] = None

    ray_address: Annotated[
        Text | None,
        flag("Many nodes", "HOST:PORT", "Join the Ray cluster with this head. This host must be one of its nodes."),
    ] = None
    prefill_resource: Annotated[
        tuple[Text, ...], flag("Many nodes", "NAME=AMOUNT", "Make each prefill rank take this Ray resource.")
    ] = ()
    decode_resource: Annotated[
        tuple[Text, ...], flag("Many nodes", "NAME=AMOUNT", "Make each decode rank take this Ray resource.")
    ] = ()
    prefill_label: Annotated[
        tuple[Text, ...], flag("Many nodes", "KEY=VALUE", "Place prefill workers on nodes with this label.")
    ] = ()
    decode_label: Annotated[
        tuple[Text, ...], flag("Many nodes", "KEY=VALUE", "Place decode workers on nodes with this label.")
    ] = ()
    placement_timeout: Annotated[float, time_flag("Many nodes", "Give Ray this long to place a worker.")] = 120

    store: Annotated[
        tuple[Text, ...],
        Meta(min_length=1),
        flag("Store", "NAME|URL", "Keep KV in auto, vineyard, valkey or a URL. Repeat it for tiers, fastest first."),
    ] = ("auto",)
    store_size: Annotated[Text | None, flag("Store", "SIZE", "Give each tier this size, such as 4GiB.")] = None
    store_cache: Annotated[
        bool, flag("Store", None, "Keep KV in the store after its hand-off, as by default, or delete it.")
    ] = True

    request_timeout: Annotated[float, time_flag("Limits", "End a request that takes longer than this.")] = 3600
    queue_timeout: Annotated[float, time_flag("Limits", "End a request that waits this long for a worker.")] = 120
    max_queued: Annotated[int, Meta(ge=0), flag("Limits", "N", "Let N requests wait, and refuse more.")] = 256
    worker_timeout: Annotated[float, time_flag("Limits", "Replace a worker that is silent for this long.")] = 10
    start_timeout: Annotated[float, time_flag("Limits", "Give each process this long to start, downloads aside.")] = 600
    shutdown_delay: Annotated[
        float, time_flag("Limits", "On a stop, fail /ready but admit requests for this long.", allows_zero=True)
    ] = 0
    shutdown_grace: Annotated[
        float, time_flag("Limits", "After that delay, give requests this long to finish.", allows_zero=True)
    ] = 30

    host: Annotated[Text, flag("Network", "ADDRESS", "Listen for gRPC and HTTP on this address.")] = "127.0.0.1"
    grpc_port: Annotated[Port, flag("Network", "PORT", "Serve gRPC on this port; 0 picks a free one.")] = 50051
    http_port: Annotated[Port, flag("Network", "PORT", "Serve HTTP on this port; 0 picks a free one.")] = 8000
    metrics_port: Annotated[
        Port | None, flag("Network", "PORT", "Serve /metrics without a key on this port too; 0 picks a free one.")
    ] = None
    frontends: Annotated[
        Annotated[int, Meta(ge=1, le=64)] | None,
        flag("Network", "N", "Serve both ports from N processes. The default is one for every 8 cores."),
    ] = None
    dashboard_port: Annotated[
        Port, flag("Network", "PORT", "Serve Ray's dashboard on this loopback port; 0 picks a free one.")
    ] = 8265
    api_key_file: Annotated[
        Text | None, flag("Network", "FILE", "Require one of this file's API keys, one a line.")
    ] = None
    admin_key_file: Annotated[
        Text | None, flag("Network", "FILE", "Let this file's keys see and change the cluster.")
    ] = None
    allow_no_key: Annotated[
        bool, flag("Network", None, "Listen beyond loopback without an API key, or join a Ray without authentication.")
    ] = False
    share_cache: Annotated[bool, flag("Network", None, "Let all API keys share one prefix cache.")] = False
    allowed_hosts: Annotated[
        tuple[Text, ...],
        flag("Network", "NAME", "Answer to this Host too, on loopback without keys. Repeat it for more."),
    ] = ()
    allowed_origins: Annotated[
        tuple[Text, ...],
        flag("Network", "ORIGIN", "Let web pages from this origin call HTTP (CORS). Repeat it for more."),
    ] = ()
    allowed_media_domains: Annotated[
        tuple[Text, ...],
        flag(
            "Network", "HOST", "Fetch the URLs of images from this host, and by default from none. Repeat it for more."
        ),
    ] = ()
    tls_cert: Annotated[
        Text | None, flag("Network", "FILE", "Serve gRPC and HTTP over TLS, with this PEM certificate chain.")
    ] = None
    tls_key: Annotated[
        Text | None, flag("Network", "FILE", "Read the certificate's PEM private key from this file.")
    ] = None

    tenants: dict[str, dict[str, Any]] = {}  # for each name, fields of the router's `TenantSettings`

    @property
    def names(self) -> tuple[str, ...]:
        """The names by which requests ask for the model."""
        return tuple(dict.fromkeys(self.served_model_name)) or (self.model,)

    @property
    def objectives(self) -> Objectives:
        return Objectives(self.ttft_slo, self.tpot_slo, self.itl_slo)

    @property
    def autoscales(self) -> bool:
        """Tell whether objectives size the pools. `--disaggregate never` has one pool, which they do not size."""
        return self.objectives != Objectives() and self.disaggregate != "never"


FLAGS = tuple(field for field in fields(UpOptions) if field.name != "tenants")
_MODEL_PANELS = ("Model", "Workers", "Objectives", "Autoscaling", "Many nodes")
_MODEL_LIMITS = ("request_timeout", "queue_timeout", "max_queued")
MODEL_FIELDS = tuple(
    field.name
    for field in FLAGS
    if field.name in _MODEL_LIMITS
    or (get_args(field.type)[-1].extra["panel"] in _MODEL_PANELS and field.name not in ("memory", "ray_address"))
)
"""The options that each model has for itself. All others are the whole cluster's."""
