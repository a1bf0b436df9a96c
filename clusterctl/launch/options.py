"""Everything that `up` can be told. The flags, the config file's keys and `Cluster`'s arguments all come from here."""

from typing import Annotated, Literal, get_args, get_origin

from msgspec import Meta, Struct

from clusterctl.launch.state import DEFAULT_NAME
from llm_engine.spec.config import DEFAULT_MODEL, Backend


def flag(panel: str, metavar: str | None, description: str) -> Meta:
    return Meta(description=description, extra={"panel": panel, "metavar": metavar})


def choices(annotation: object) -> tuple[str, ...]:
    """The words that a field allows, if it lists them."""
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return tuple(word for part in get_args(annotation) for word in choices(part))


Count = Annotated[int, Meta(ge=1, le=2**31)]
Degree = Annotated[int, Meta(ge=1, le=128)]
Workers = Annotated[int, Meta(ge=1, le=256)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Text = Annotated[str, Meta(min_length=1)]
Timeout = Annotated[float, Meta(gt=0, le=1e7)]
Delay = Annotated[float, Meta(ge=0, le=1e7)]


class UpOptions(Struct, frozen=True, kw_only=True):
    name: Annotated[Text, flag("Options", "NAME", "Lets several clusters share a machine.")] = DEFAULT_NAME

    model: Annotated[Text, flag("Model", "ID|FOLDER", "A model on the Hugging Face hub, or a folder.")] = DEFAULT_MODEL
    revision: Annotated[Text | None, flag("Model", "REV", "A branch, tag or commit of a model on the hub.")] = None
    device: Annotated[Literal["auto", "cpu", "cuda"], flag("Model", None, "With cuda, each rank has a GPU.")] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], flag("Model", None, "Of the arithmetic and the KV.")
    ] = "auto"
    attention_backend: Annotated[Backend | None, flag("Model", None, "Default: the fastest for the device.")] = None
    served_model_name: Annotated[
        tuple[Text, ...], flag("Model", "NAME", "The model's name in the APIs. Repeat it for several.")
    ] = ()
    chat_template: Annotated[Text | None, flag("Model", "FILE", "A Jinja template in place of the model's.")] = None
    tool_call_parser: Annotated[
        Text, flag("Model", "NAME", "How the model writes tool calls: auto, hermes, mistral or llama3_json.")
    ] = "auto"

    prefill: Annotated[int, Meta(ge=0, le=128), flag("Workers", "N", "Prefill workers.")] = 1
    decode: Annotated[int, Meta(ge=1, le=128), flag("Workers", "N", "Decode workers.")] = 1
    tp: Annotated[Degree, flag("Workers", "N", "Tensor parallelism: the ranks that each worker is split into.")] = 1
    prefill_tp: Annotated[Degree, flag("Workers", "N", "In place of --tp, for prefill workers.")] = 1
    decode_tp: Annotated[Degree, flag("Workers", "N", "In place of --tp, for decode workers.")] = 1
    disaggregate: Annotated[
        Literal["auto", "always", "never"], flag("Workers", None, "Which prompts go to the prefill pool.")
    ] = "auto"
    routing: Annotated[
        Literal["cache-aware", "least-loaded", "round-robin"], flag("Workers", None, "How workers are chosen.")
    ] = "cache-aware"
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None, flag("Workers", "N", "The most cores that one worker uses.")
    ] = None
    max_model_len: Annotated[Count | None, flag("Workers", "TOKENS", "Prompt and output together.")] = None
    token_budget: Annotated[Count | None, flag("Workers", "TOKENS", "The most that one step computes.")] = None
    max_num_seqs: Annotated[Count | None, flag("Workers", "N", "Sequences that one worker runs at once.")] = None
    num_blocks: Annotated[Count | None, flag("Workers", "N", "KV blocks in each worker's pool.")] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1), flag("Workers", "SHARE", "The share of its GPU's memory that a worker takes.")
    ] = 0.9
    prefix_cache: Annotated[bool, flag("Workers", None, "Reuse the KV of earlier prompts.")] = True

    ttft_slo: Annotated[
        Timeout | None, flag("Planner", "SECONDS", "Resize the pools so that 9 first tokens in 10 take less.")
    ] = None
    tpot_slo: Annotated[
        Timeout | None, flag("Planner", "SECONDS", "Resize the pools so that the mean token gap is less.")
    ] = None
    min_workers: Annotated[Workers | None, flag("Planner", "N", "Of both pools. Default: as at the start.")] = None
    max_workers: Annotated[Workers | None, flag("Planner", "N", "Of both pools. Default: as at the start.")] = None

    ray_address: Annotated[
        Text | None, flag("Many nodes", "HOST:PORT", "Join the Ray with this head, of which this host is a node.")
    ] = None
    prefill_resource: Annotated[
        tuple[Text, ...], flag("Many nodes", "NAME=AMOUNT", "A Ray resource that each prefill rank takes.")
    ] = ()
    decode_resource: Annotated[
        tuple[Text, ...], flag("Many nodes", "NAME=AMOUNT", "A Ray resource that each decode rank takes.")
    ] = ()
    prefill_label: Annotated[
        tuple[Text, ...], flag("Many nodes", "KEY=VALUE", "A label that the nodes of prefill workers have.")
    ] = ()
    decode_label: Annotated[
        tuple[Text, ...], flag("Many nodes", "KEY=VALUE", "A label that the nodes of decode workers have.")
    ] = ()
    placement_timeout: Annotated[Timeout, flag("Many nodes", "SECONDS", "For Ray to find a worker a node.")] = 120

    store: Annotated[
        tuple[Text, ...],
        Meta(min_length=1),
        flag("Store", "NAME|URL", "auto, vineyard, valkey or a URL. Repeat it for tiers, fastest first."),
    ] = ("auto",)
    store_size: Annotated[Text | None, flag("Store", "SIZE", "Of each tier, such as 4GiB.")] = None
    store_cache: Annotated[bool, flag("Store", None, "Keep KV in the store after its hand-off.")] = True

    request_timeout: Annotated[Timeout, flag("Limits", "SECONDS", "The longest life of a request.")] = 3600
    queue_timeout: Annotated[Timeout, flag("Limits", "SECONDS", "The longest wait for room on a worker.")] = 120
    max_queued: Annotated[int, Meta(ge=0), flag("Limits", "N", "Requests that may wait; more are refused.")] = 256
    worker_timeout: Annotated[Timeout, flag("Limits", "SECONDS", "A worker silent for this long is replaced.")] = 10
    start_timeout: Annotated[Timeout, flag("Limits", "SECONDS", "For each process to start, downloads aside.")] = 600
    shutdown_delay: Annotated[Delay, flag("Limits", "SECONDS", "On a stop, fail /ready but admit this long.")] = 0
    shutdown_grace: Annotated[Delay, flag("Limits", "SECONDS", "Then give streams this long to finish.")] = 30

    host: Annotated[Text, flag("Network", "ADDRESS", "Where gRPC and HTTP listen.")] = "127.0.0.1"
    grpc_port: Annotated[Port, flag("Network", "PORT", "0 picks a free port.")] = 50051
    http_port: Annotated[Port, flag("Network", "PORT", "0 picks a free port.")] = 8000
    dashboard_port: Annotated[Port, flag("Network", "PORT", "Ray's dashboard, on loopback. 0 picks one.")] = 8265
    api_key_file: Annotated[Text | None, flag("Network", "FILE", "Keys for requests, one a line.")] = None
    admin_key_file: Annotated[Text | None, flag("Network", "FILE", "Keys that may change the cluster.")] = None
    allow_no_key: Annotated[bool, flag("Network", None, "Listen beyond loopback without an API key.")] = False
    tls_cert: Annotated[Text | None, flag("Network", "FILE", "A PEM certificate chain for both fronts.")] = None
    tls_key: Annotated[Text | None, flag("Network", "FILE", "Its PEM private key.")] = None
