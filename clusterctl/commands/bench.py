"""The flags of `clusterctl bench`, whose measuring `clusterctl.bench` does."""

import math
import secrets
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_args

import typer

from clusterctl.bench.texts import PROMPTS, TextWorkload, real_text
from clusterctl.bench.workloads import BenchRequest, Workload, synthetic
from clusterctl.commands.options import Address, Name, time_option
from clusterctl.errors import UsageError
from clusterctl.launch.options import TimeRule
from clusterctl.launch.state import DEFAULT_NAME

DEFAULT_REQUESTS = 60
DEFAULT_CONCURRENCY = 8
DEFAULT_BLOCK_TOKENS = 64
DEFAULT_WORKERS = 2
WORKLOADS = (*get_args(Workload), *get_args(TextWorkload))
_MAX_COUNT = 1_000_000
_ANY_TIME = TimeRule(max_s=1e12)


def _positive(value: float | None) -> float | None:
    if value is not None and not (math.isfinite(value) and value >= 1e-3):
        raise typer.BadParameter("must be a number of at least 0.001")
    return value


def _option(panel: str, metavar: str | None, description: str, *names: str, **checks: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=description, rich_help_panel=panel, **checks)


def _count(panel: str, description: str, minimum: int = 1, maximum: int = _MAX_COUNT) -> Any:
    return _option(panel, "N", description, min=minimum, max=maximum)


def _objective(flag: str, figure: str) -> Any:
    return time_option(flag, f"Set the objective for {figure}.", _ANY_TIME, "Load", needs_unit=True)


def bench(
    url: Annotated[
        str | None, _option("Server", "URL", "Measure this OpenAI-compatible server in place of the cluster.", "--url")
    ] = None,
    model: Annotated[
        str | None, _option("Server", "NAME", "Ask for this model, and not the first that the server lists.")
    ] = None,
    prompt_form: Annotated[
        Literal["ids", "text", "chat"],
        _option("Server", "ids|text|chat", "Send token ids, words, or words in a chat turn."),
    ] = "ids",
    ignore_eos: Annotated[bool, _option("Server", None, "Ask for replies of an exact length.")] = True,
    timeout: Annotated[
        float, time_option("--timeout", "Count a request that takes longer as failed.", _ANY_TIME, "Server")
    ] = 600,
    workload: Annotated[
        Literal[Workload, TextWorkload] | None,
        _option("Workload", "|".join(WORKLOADS), "Send this workload. The default is chat."),
    ] = None,
    requests: Annotated[
        int | None,
        _count("Workload", "Send N requests in each run. The default is 60, more in a search, or the whole trace."),
    ] = None,
    input_tokens: Annotated[int | None, _count("Workload", "Override the workload's prompt length.")] = None,
    output_tokens: Annotated[int | None, _count("Workload", "Override the workload's reply length.")] = None,
    trace: Annotated[Path | None, _option("Workload", "FILE", "Replay a trace in Mooncake's format.")] = None,
    block_tokens: Annotated[
        int | None, _count("Workload", "Send N tokens for each 512 in the trace. The default is 64.", maximum=512)
    ] = None,
    seed: Annotated[
        int | None, _option("Workload", "N", "Seed the prompts' text. The default is a new seed.", min=0)
    ] = None,
    rate: Annotated[
        float | None,
        _option(
            "Load",
            "R",
            "Send R requests a second on average, as Poisson arrivals or as the trace's.",
            callback=_positive,
        ),
    ] = None,
    concurrency: Annotated[int | None, _count("Load", "Keep N requests running. The default is 8.")] = None,
    ttft_slo: Annotated[float | None, _objective("--ttft-slo", "the time to first token (TTFT)")] = None,
    tpot_slo: Annotated[float | None, _objective("--tpot-slo", "a request's mean gap between tokens (TPOT)")] = None,
    itl_slo: Annotated[
        float | None, _objective("--itl-slo", "the mean of a request's slowest tenth of gaps (ITL)")
    ] = None,
    compare: Annotated[
        bool, _option("Comparison", None, "Measure the promising layouts in turn, and recommend one.", "--compare")
    ] = False,
    workers: Annotated[
        int | None, _count("Comparison", "Split N workers between the pools. The default is 2.", 2, 128)
    ] = None,
    token_budget: Annotated[
        list[int] | None,
        _count("Comparison", "Try this budget in colocated mode. Repeat it; by default, measured costs choose."),
    ] = None,
    config: Annotated[
        Path | None, _option("Comparison", "FILE", "Read the clusters' other options from this config file.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="PATH", help="Write PATH.json and PATH.html.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the JSON report in place of the tables.")] = False,
    name: Name = DEFAULT_NAME,
    address: Address = None,
) -> None:
    """Measure a server under load. With an objective and no --rate or --concurrency, search for its goodput."""
    from clusterctl.bench.client import ClientOptions
    from clusterctl.bench.compare import Comparison
    from clusterctl.bench.measure import BenchPlan
    from clusterctl.bench.results import LatencySlos, OfferedLoad
    from clusterctl.bench.session import Session
    from clusterctl.bench.target import described_cluster, server_at
    from clusterctl.bench.trace import read_trace

    other_cluster = name != DEFAULT_NAME
    _refuse(rate, "with --rate", concurrency=concurrency)
    _refuse(trace, "with --trace", workload=workload, input_tokens=input_tokens, output_tokens=output_tokens)
    _refuse(not trace, "without --trace", block_tokens=block_tokens)
    _refuse(url, "with --url", name=other_cluster, address=address)
    _refuse(compare, "with --compare, which starts its own clusters", url=url, name=other_cluster, address=address)
    _refuse(not compare, "without --compare", workers=workers, token_budget=token_budget, config=config)
    _refuse(workload == "mixed", "with mixed lengths", input_tokens=input_tokens, output_tokens=output_tokens)

    make_requests: Callable[[int], list[BenchRequest]]
    if workload in PROMPTS:
        situation = "with real text, which goes to the chat route"
        _refuse(True, situation, input_tokens=input_tokens, prompt_form=prompt_form == "text")
        make_requests = partial(real_text, cast(TextWorkload, workload), output_tokens=output_tokens)
        prompt_form = "chat"
    else:
        kind = cast(Workload, workload or "chat")
        make_requests = partial(synthetic, kind, input_tokens=input_tokens, output_tokens=output_tokens)
    if trace:
        work = read_trace(trace, block_tokens or DEFAULT_BLOCK_TOKENS, requests)
    else:
        work = make_requests(requests or DEFAULT_REQUESTS)
    limits_ms = [round(limit_s * 1e3, 6) if limit_s else None for limit_s in (ttft_slo, tpot_slo, itl_slo)]
    objectives = LatencySlos(*limits_ms) if any(limits_ms) else None
    load = OfferedLoad(rate, concurrency) if rate or concurrency else None
    # A trace is replayed at the server's own pace, but clusters that are compared must all get the same load.
    if not (load or objectives) and (compare or not trace):
        load = OfferedLoad(concurrency=DEFAULT_CONCURRENCY)
    seed = secrets.randbits(32) if seed is None else seed
    client = ClientOptions(prompt_form, ignore_eos, timeout)
    plan = BenchPlan(work, None if trace or requests else make_requests, load, objectives, seed, client)

    session = Session(trace.name if trace else workload or "chat", plan, out)
    if compare:
        session.compare(Comparison(workers or DEFAULT_WORKERS, token_budget or (), model, config))
    else:
        session.measure(described_cluster(name, address, model) if url is None else server_at(url, model))
    session.show(as_json)
    if all(run.failed == run.requests for result in session.report.results for run in result.runs):
        raise UsageError("every request failed; the report gives the causes")


def _refuse(condition: object, situation: str, **flags: object) -> None:
    """If the condition holds, raise UsageError for the first of these flags that was given."""
    for flag, value in flags.items():
        if condition and value:
            raise UsageError(f"--{flag.replace('_', '-')} cannot be used {situation}; leave it out")
