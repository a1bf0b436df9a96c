"""The router checks a grammar that proves slow in a queue of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

from llm_engine.text.grammar import checker
from router.settings import DispatchSettings
from tests.support.frontends import scripted_frontends
from tests.support.text_models import smollm2_config


def test_a_good_grammar_is_served_while_slow_ones_wait_for_their_verdicts(monkeypatch):
    reached, let_through, check = threading.Event(), threading.Event(), checker.GrammarChecker.check

    def held_check(self, *arguments):
        reached.set()
        assert let_through.wait(120)
        return check(self, *arguments)

    monkeypatch.setattr(checker.GrammarChecker, "check", held_check)
    monkeypatch.setattr(checker, "QUICK_CPU_S", 0.2)
    monkeypatch.setattr(checker, "FULL_CPU_S", 0.2)
    with scripted_frontends(smollm2_config()) as served, ThreadPoolExecutor(6) as clients:
        served.dispatcher.script = [2]

        def status(regex):
            body = {"prompt": "a", "structured_outputs": {"regex": regex}}
            return served.http.post("/v1/completions", json=body).status_code

        slow = [clients.submit(status, "a?" * (30_000 + number)) for number in range(6)]
        try:
            assert reached.wait(120)
            assert (status("[a-z]+"), status("(")) == (200, 400)
            assert not any(each.done() for each in slow)
        finally:
            let_through.set()
        assert [each.result() for each in slow] == [400] * 6


def test_a_request_waits_for_a_check_only_until_its_deadline(monkeypatch):
    let_through = threading.Event()
    monkeypatch.setattr(checker.GrammarChecker, "check_quickly", lambda *_: let_through.wait(120))
    monkeypatch.setattr(DispatchSettings, "timeout_s", lambda *_: 0.01)
    with scripted_frontends(smollm2_config()) as served:
        response = served.http.post("/v1/completions", json={"prompt": "a", "structured_outputs": {"regex": "a"}})
        let_through.set()
    assert (response.status_code, response.json()["error"]["code"]) == (504, "deadline_exceeded")
