"""Token masks are computed in processes of their own, and a late one holds up only its own sequence."""

import os
from contextlib import contextmanager, suppress

import psutil
import pytest

from llm_engine.core.engine import Engine
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Sampling
from llm_engine.text.grammar import connection
from llm_engine.text.grammar.build import build_grammar
from llm_engine.text.grammar.matcher import GrammarCompiler
from tests.support.checkpoints import tiny_checkpoint
from tests.support.local_cluster import LocalCluster, Stream, random_prompt, wait_until

PROMPT = random_prompt(70)
RULED = {
    "temperature": 1.0,
    "seed": 3,
    "presence_penalty": 0.5,
    "grammar": build_grammar("regex", "([a-m][0-9] ){400}"),
}


def grammar_processes():
    def is_grammar_server(process):
        try:
            return "llm_engine.text.grammar.server" in process.cmdline()
        except psutil.Error:
            return False

    return [process for process in psutil.Process().children(recursive=True) if is_grammar_server(process)]


@pytest.fixture(scope="module")
def _local():
    others = set(grammar_processes())
    with LocalCluster(tiny_checkpoint(), token_budget=32) as cluster:
        cluster.grammar_processes = lambda: set(grammar_processes()) - others
        yield cluster
        started = cluster.grammar_processes()
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in started))


@pytest.fixture
def local(_local, monkeypatch):
    monkeypatch.setattr(connection, "STOPPED_S", 300)  # The tests stop processes to make masks late.
    _local.generate(PROMPT, 3, **RULED)
    yield _local
    _local.wait_until_at_rest()


@contextmanager
def frozen(processes):
    for process in processes:
        process.suspend()
    try:
        # A signal takes effect only when its process is next scheduled, and another thread may answer before that.
        wait_until(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def test_a_stream_runs_to_its_end_while_no_mask_comes_and_the_late_masks_change_no_token(local):
    plain = local.generate(PROMPT, 40).token_ids
    with frozen(local.grammar_processes()):
        ruled = local.submit(PROMPT, 30, n=3, prompt_logprobs=0, **RULED)
        wait_until(lambda: any(s.awaits_mask for s in local.workers["prefill-0"].node.scheduler.running))
        assert local.generate(PROMPT, 40).token_ids == plain
        assert ruled.samples == [[], [], []]
    ruled.result()

    engine, offline = Engine(local.config), [[], [], []]
    for output in engine.generate([EngineRequest("", PROMPT, Sampling(30, prompt_logprobs=0, **RULED), 3)]):
        offline[output.sample].append(output.token.id)
    engine.close()
    assert (ruled.samples, ruled.prompt_logprobs) == (offline, output.prompt_logprobs)
    assert [route.recomputed_tokens for route in ruled.routes] == [0, 0, 0]


def test_a_worker_runs_no_grammar_itself_and_keeps_one_process_for_all_samples(local, monkeypatch):
    monkeypatch.setattr(GrammarCompiler, "tokenizer", property(lambda _: pytest.fail("the worker loaded llguidance")))
    before = local.grammar_processes()
    assert len(local.generate(PROMPT, 3, n=8, **RULED).samples) == 8
    assert local.grammar_processes() <= before


def test_a_request_outlives_the_death_of_every_grammar_process(local):
    expected, processes = local.generate(PROMPT, 10, **RULED).token_ids, local.grammar_processes()
    with frozen(processes):
        stream = local.submit(PROMPT, 10, **RULED)
        wait_until(lambda: any(s.awaits_mask for s in local.workers["prefill-0"].node.scheduler.running))
        for process in sorted(processes, key=lambda each: each.ppid() != os.getpid()):
            is_server = process.ppid() == os.getpid()
            process.kill()
            if is_server:
                process.wait(60)
    assert stream.result().token_ids == expected
    assert local.generate(PROMPT, 10, **RULED).token_ids == expected


def test_stopped_processes_are_replaced_and_the_request_goes_on(local, monkeypatch):
    expected = local.generate(PROMPT, 10, **RULED).token_ids
    monkeypatch.setattr(connection, "STOPPED_S", 0.1)
    with frozen(processes := local.grammar_processes()):
        assert local.generate(PROMPT, 10, **RULED).token_ids == expected
        wait_until(lambda: not local.grammar_processes() & processes)


def test_a_tenant_does_not_get_the_process_in_which_another_has_compiled_its_grammars(local):
    before = local.grammar_processes()
    Stream(local, EngineRequest("other", PROMPT, Sampling(3, **RULED), cache_tenant="other")).result()
    assert len(local.grammar_processes() - before) == len(local.workers)


def test_a_grammar_at_a_dead_end_fails_its_own_request(local):
    with pytest.raises(RequestError) as failure:
        local.generate(PROMPT, 10, grammar=build_grammar("json_schema", {"$ref": "#"}))
    assert (failure.value.code, local.lost) == ("grammar_failed", [])
