"""Everything that the release tests take from internal modules. When those move, only this file follows them."""

import math
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import get_args
from unittest import mock

import msgspec

from clusterctl.__main__ import app
from clusterctl.bench.page import render_page
from clusterctl.bench.results import REPORT_VERSION, BenchReport, LatencySlos
from clusterctl.launch.config import make_launch_spec
from clusterctl.launch.state import StateFolder
from llm_engine.backends.cpu import host
from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.errors import ErrorCode, RequestError
from router.frontend import stored_responses
from router.frontend.grpc.calls import STATUS_CODES
from router.frontend.http.errors import describe
from tests.support.frontends import running_frontends
from tests.support.local_cluster import LocalCluster
from tests.support.stepping import logits_and_kv
from tests.support.tiles import with_low_tiles

COMMAND_LINE = app
INSTRUCTION_SETS = {isa.name: isa for isa in host.quantized_variants()}
FLOAT_INSTRUCTION_SETS = [isa.name for isa in host.VARIANTS]


def host_features():
    return host.host_features()


def kernel_version():
    return host.KERNEL_VERSION


@contextmanager
def only_instruction_set(name, version=None, low_tiles=False, **changes):
    """Makes the engines of this process use one instruction set, with `changes` to its fields."""
    isa = replace(INSTRUCTION_SETS[name], **changes)
    if low_tiles:
        isa = with_low_tiles(isa)
    version = version or host.KERNEL_VERSION
    with mock.patch.multiple(host, VARIANTS=(isa,), quantized_variants=lambda: [isa], KERNEL_VERSION=version):
        yield


def run_model(folder, quantization, dtype, token_ids, arm=None):
    """Returns the KV fingerprint, the bytes of every position's logits, and the bytes of the KV as it is stored.

    With `arm`, an `EmulatedArm`, the model runs there.
    """
    dtype, _, kv_dtype = dtype.partition("/")  # "bfloat16/int8" names the KV cache's type too.
    options = {"dtype": dtype, "kv_cache_dtype": kv_dtype or "auto", "quantization": quantization or "none"}
    options = EngineOptions(str(folder), device="cpu", num_blocks=128, token_budget=len(token_ids), **options)
    if arm:
        config = arm.plan(options)
        return config.fingerprint, *arm.call(logits_and_kv, config, token_ids)
    config = plan_engine(options)
    return config.fingerprint, *logits_and_kv(config, token_ids)


@contextmanager
def serving(folder, store, options, frontend_settings):
    """Runs workers, router and both frontends in this process. Yields an HTTP client, the gRPC address, and a function
    that returns the router's part of `status --json` once the cluster is at rest."""
    with (
        LocalCluster(folder, stores=[store], device="cpu", num_blocks=128, **options) as cluster,
        running_frontends(cluster.config, cluster.router, cluster.loop, **frontend_settings) as served,
    ):

        def status():
            cluster.wait_until_at_rest()
            return asdict(cluster.status())

        yield served.http, f"127.0.0.1:{served.frontends.grpc_port}", status


def responses_of_any_age():
    """Keeps stored responses from expiring, as those of a recording would."""
    return mock.patch.object(stored_responses, "MAX_AGE_S", math.inf)


def error_codes():
    """Returns the HTTP status, OpenAI's error type and the gRPC status of each error code."""
    answers = {code: describe(RequestError(code, "")) for code in get_args(ErrorCode)}
    return {code: (status, body.error.type, STATUS_CODES[code].name) for code, (status, body) in answers.items()}


def up_options(config_file=None):
    """Returns the value that each key of the config file has for `up`."""
    return msgspec.json.decode(msgspec.json.encode(make_launch_spec({}, config_file).options))


def rewrite_state(name):
    """Reads a cluster's state.json and writes it again."""
    folder = StateFolder(name)
    folder.write(folder.read())


def read_report(text):
    """Reads a JSON report of any version into today's records."""
    report = msgspec.json.decode(text, type=BenchReport)
    if report.version == 1 and report.objectives:  # Its `tpot_ms` bounds the slowest tenth of gaps.
        report = replace(report, objectives=LatencySlos(report.objectives.ttft_ms, itl_ms=report.objectives.tpot_ms))
    return replace(report, version=REPORT_VERSION)


def reread_bench_report(text):
    """Reads a JSON report, and returns it as it would be written, as JSON and as HTML."""
    report = read_report(text)
    return msgspec.json.encode(report), render_page(report)
