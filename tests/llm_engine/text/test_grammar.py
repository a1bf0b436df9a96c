import json
import re
import socket
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import jsonschema
import numpy as np
import psutil
import pytest
from tokenizers import Tokenizer

from llm_engine.config import EngineOptions
from llm_engine.planning.plan import plan_engine
from llm_engine.sampling.sampler import SamplerState, SampleTask, sample
from llm_engine.spec.errors import RequestError
from llm_engine.spec.sampling import Sampling, TokenMask
from llm_engine.text.grammar import connection, cursor, server
from llm_engine.text.grammar.build import ANSWER, MAX_GRAMMAR_BYTES, build_grammar, json_rule, requested_constraint
from llm_engine.text.grammar.checker import GrammarChecker
from llm_engine.text.grammar.connection import NextMask, Start
from llm_engine.text.grammar.matcher import GrammarCompiler, GrammarMatcher
from llm_engine.text.request import StructuredOutputs
from llm_engine.text.result import FinishedJson
from llm_engine.text.tokenizer import tokenizer_json
from tests.support.checkpoints import SMOLLM2, VOCAB_SIZE, tiny_checkpoint
from tests.support.clusters import wait_until


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


NODE = {"anyOf": [{"type": "null"}, record(value={"type": "boolean"}, next={"$ref": "#/$defs/node"})]}
SCHEMAS = [
    record(name={"type": "string", "maxLength": 12}, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(color={"enum": ["red", "grün", "青", 'a"b', None, 3]}),
    record(code={"type": "string", "pattern": r"^[A-Z]{2}-\d{3}$"}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(inner=record(flag={"type": "boolean"}, nothing={"type": "null"}), kind={"const": "x/y"}),
    {"type": "array", "items": {"type": "integer", "multipleOf": 3, "minimum": -50, "maximum": 50}, "minItems": 2},
    {"type": "array", "prefixItems": [{"type": "boolean"}, {"type": "string"}], "items": False, "minItems": 2},
    {"type": "number", "exclusiveMinimum": 0.5, "maximum": 7.25},
    {"$defs": {"node": NODE}, "$ref": "#/$defs/node"},
    {"oneOf": [record(kind={"const": "cat"}, lives={"type": "integer"}), record(kind={"const": "dog"})]},
    {"allOf": [{"type": "string", "minLength": 2}, {"maxLength": 4}]},
    {"type": "object", "properties": {"a": {"type": "null"}}, "additionalProperties": {"type": "boolean"}},
]


class Model:
    """Random logits, in which the tokens that close a value are likely."""

    def __init__(self, config):
        self.config, self.compiler = config, GrammarCompiler(config)
        self.tokenizer = Tokenizer.from_str(tokenizer_json(config))
        self.logits = np.random.default_rng(0).standard_normal((1, config.vocab_size)).astype(np.float32)
        closers = [self.tokenizer.token_to_id(text) for text in '"}],'] + list(config.eos_token_ids)
        self.logits[0, closers] += np.log(config.vocab_size) - 2

    def generate(self, grammar, seed=0, rebuild=False, **values):
        """The text, or None if it was cut short."""
        values = {"temperature": 1.0, "stop_token_ids": self.config.eos_token_ids} | values
        sampling, ids = Sampling(200, seed, grammar=grammar, **values), [40, 41]
        while len(ids) < sampling.max_tokens:
            if rebuild or len(ids) == 2:
                state = SamplerState.after(sampling, 0, ids, 2)
                matcher = GrammarMatcher(self.compiler, grammar)
            mask = TokenMask(matcher.next_mask(0, ids[2 + matcher.positions[0] :]))
            (token,) = sample(self.logits, [SampleTask(0, state, mask)])
            if isinstance(token, RequestError):
                raise token
            if token.id in sampling.stop_token_ids:
                self.last_id = token.id
                return self.tokenizer.decode(ids[2:], skip_special_tokens=False)
            assert token.id < self.tokenizer.get_vocab_size()
            ids.append(token.id)
        return None


@pytest.fixture(scope="module")
def config():
    """Has two end tokens, and ids that its tokenizer lacks."""
    planned = plan_engine(EngineOptions(model=str(tiny_checkpoint()), dtype="float32"))
    return replace(planned, vocab_size=VOCAB_SIZE + 77, eos_token_ids=(2, 0))


@pytest.fixture(scope="module")
def model(config):
    return Model(config)


@pytest.fixture(scope="module")
def real_model():
    return Model(plan_engine(EngineOptions(model=SMOLLM2)))


@pytest.fixture(scope="module")
def checker(config):
    checker = GrammarChecker(config)
    yield checker
    checker.close()


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_finished_sample_fits_its_schema(real_model, checker, schema):
    grammar = build_grammar("json_schema", schema)
    checker.check(grammar)
    texts = [text for seed in range(18) if (text := real_model.generate(grammar, seed)) is not None]
    assert len(texts) >= 17
    for text in texts:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    assert len(set(texts)) > 1


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_state_rebuilt_at_every_token_gives_the_same_text(real_model, schema):
    grammar = build_grammar("json_schema", schema)
    assert real_model.generate(grammar, rebuild=True) == real_model.generate(grammar) is not None


@pytest.fixture
def _little_fuel(monkeypatch):
    monkeypatch.setattr(cursor, "OWN_LEXER_FUEL", cursor.SHARED_LEXER_FUEL)


@pytest.mark.usefixtures("_little_fuel")
@pytest.mark.parametrize(
    ("hard", "text"),
    [
        ({"type": "string", "pattern": "^.*a.{30}$", "maxLength": 100}, '"ab", "'),  # too much work for the lexer
        ({"type": "object", "properties": {f"p{i}": {"type": "null"} for i in range(600)}}, '{"p1": 1'),  # and parser
    ],
)
def test_a_schema_that_is_too_much_midway_is_relaxed_there_however_the_tokens_arrive(real_model, hard, text):
    grammar = build_grammar("json_schema", record(first={"const": 1}, hard=hard, last={"const": 2}))
    token_ids = real_model.tokenizer.encode('{"first": 1, "hard": ' + text).ids
    stepped = GrammarMatcher(real_model.compiler, grammar)
    masks = [stepped.next_mask(0, []), *(stepped.next_mask(0, [token_id]) for token_id in token_ids)]
    assert not stepped.is_fallback
    for known in range(len(token_ids)):
        resumed = GrammarMatcher(real_model.compiler, grammar)
        assert resumed.next_mask(0, token_ids[:known]) == masks[known]
        drafted = list(resumed.draft_masks(0, token_ids[known:]))
        assert drafted == masks[known + 1 :][: len(drafted)]
        assert resumed.next_mask(0, token_ids[known : known + 1]) == masks[known + 1]
    assert GrammarMatcher(real_model.compiler, grammar).next_mask(0, token_ids) == masks[-1]


@pytest.mark.usefixtures("_little_fuel")
def test_a_sample_that_is_too_much_for_the_lexer_breaks_it_for_no_other(real_model):
    grammar = build_grammar("lark", 'start: "easy" /[a-z]+/ | "hard" HARD\nHARD: /.*a.{30}/ & /.{0,100}/')
    easy, hard = (real_model.tokenizer.encode(text).ids for text in ("easy", "hard"))
    beside = GrammarMatcher(real_model.compiler, grammar)
    expected = beside.next_mask(0, easy), GrammarMatcher(real_model.compiler, grammar).next_mask(0, easy + hard)
    with pytest.raises(RequestError, match="too much work"):
        GrammarMatcher(real_model.compiler, grammar).next_mask(0, hard)
    assert (GrammarMatcher(real_model.compiler, grammar).next_mask(0, easy), beside.next_mask(0, hard)) == expected


def test_json_object_gives_an_object(model):
    texts = [
        model.generate(build_grammar(*requested_constraint(StructuredOutputs(json_object=True))), seed)
        for seed in range(10)
    ]
    assert {type(json.loads(text)) for text in texts if text} == {dict}


def test_a_model_that_loves_whitespace_still_finishes(model):
    blanks = tuple((model.tokenizer.encode(blank).ids[0], 100.0) for blank in " \n\t")
    schema = record(a={"const": 1}, b={"const": [1, 2]}) | {"x-guidance": {"whitespace_flexible": True}}
    assert model.generate(build_grammar("json_schema", schema), logit_bias=blanks) == '{"a": 1, "b": [1, 2]}'


@pytest.mark.parametrize("regex", [r"\d{3}-\w{2}", r"^(yes|no)$", r"a/b\n\\[\d/]", "é+\n", r"(?i)ab\s", ""])
def test_text_matches_its_regex(model, regex):
    for seed in range(8):
        assert re.fullmatch(regex, model.generate(build_grammar("regex", regex), seed))


def test_every_choice_and_nothing_else_is_given(model):
    choices = ["yes", "yes please", 'a "b"\n\\', "🙂", ".*", "", "<|im_end|>"]
    model = Model(model.config)
    model.logits[:] = 0
    assert {model.generate(build_grammar("choice", choices), seed) for seed in range(150)} == set(choices)


def test_thousands_of_choices_work(model):
    choices = [f"item {number}" for number in range(5000)]
    assert model.generate(build_grammar("choice", choices)) in choices


def test_a_lark_grammar_can_hold_a_schema(model):
    text = model.generate(build_grammar("lark", f'start: "call " body\nbody: {json_rule(SCHEMAS[2])}'))
    jsonschema.validate(json.loads(text.removeprefix("call ")), SCHEMAS[2])


@pytest.mark.parametrize("end_token", [0, 2])
def test_any_end_token_ends_a_finished_grammar_and_none_an_unfinished_one(model, end_token):
    grammar = build_grammar("regex", "abc")
    assert model.generate(grammar, temperature=0.0, logit_bias=((end_token, 100.0),), min_tokens=9) == "abc"
    assert model.last_id == end_token


def test_a_grammar_failure_is_reported_for_its_own_row(model):
    plain, digits = Sampling(9), Sampling(9, grammar=build_grammar("regex", r"\d+"))
    with pytest.raises(RequestError) as failure:
        GrammarMatcher(model.compiler, digits.grammar).next_mask(0, [model.tokenizer.token_to_id("x")])
    draws = [
        SampleTask(0, SamplerState.after(digits, 0, [40], 1), TokenMask(failure.value)),
        SampleTask(0, SamplerState.after(plain, 0, [40], 1)),
    ]
    departed, token = sample(model.logits, draws)
    assert (departed.code, token.id) == ("grammar_failed", model.logits.argmax())


def test_the_samples_of_a_request_share_one_budget_of_work_that_no_clock_counts(real_model):
    ambiguous = build_grammar("lark", "start: s\ns: s s | s s s | /[a-z ]/")
    word = real_model.tokenizer.encode(" and").ids

    def masks_given(grammar, n, most):
        matcher = GrammarMatcher(real_model.compiler, grammar, n)
        for given in range(most):
            try:
                matcher.next_mask(n - 1, word if given else [])
            except RequestError as error:
                assert (error.code, "lower n" in error.message) == ("grammar_failed", True)
                return given
        return most

    assert masks_given(ambiguous, 128, 6) < masks_given(ambiguous, 32, 6) < masks_given(ambiguous, 1, 6) == 6
    assert masks_given(build_grammar("lark", "start: /[a-z ]/+"), 128, 20) == 20


@pytest.mark.parametrize(("n", "lowered"), [(1, []), (32, [server.LOW_PRIORITY])])
def test_a_request_whose_masks_take_long_together_loses_priority_and_nothing_else(model, monkeypatch, n, lowered):
    niced, readings = [], count()
    monkeypatch.setattr(server, "time", SimpleNamespace(thread_time=lambda: next(readings) * 0.005))
    monkeypatch.setattr(server, "os", SimpleNamespace(nice=niced.append))
    steps = [[], *[[model.tokenizer.token_to_id("a")]] * 30]
    asked = [NextMask(index, token_ids) for token_ids in steps for index in range(n)]
    answers = list(server.replies(model.compiler, iter([Start(build_grammar("regex", "a+"), n), *asked])))
    assert (niced, answers[-1].low_priority) == (lowered, bool(lowered))
    assert len([answer for answer in answers if answer.mask]) == len(asked)


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("json_schema", {"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
        ("json_schema", {"$ref": "#"}, "no token can continue"),
        ("json_schema", {"const": float("nan")}, "JSON"),
        ("json_schema", {"type": "String"}, "not valid: at /type"),
        ("json_schema", {"pattern": "("}, "not valid"),
        ("json_schema", [], "must be an object"),
        ("json_schema", "{type: null}", "not JSON"),
        pytest.param("json_schema", "[" * 100_000, "not JSON", id="deep text"),
        ("json_schema", {"description": "x" * MAX_GRAMMAR_BYTES}, "the limit is 131,072"),
        ("regex", "(?=a)", "look-around"),
        ("regex", "\ud800", "surrogate"),
        ("regex", 7, "must be a string"),
        ("choice", [], "one or more"),
        ("choice", ["a", 1], "strings"),
        ("lark", "start: missing", "missing"),
    ],
)
def test_what_cannot_be_enforced_is_refused_with_its_cause(checker, kind, value, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        checker.check(build_grammar(kind, value))
    assert refusal.value.code == "invalid_request"


def test_a_reference_to_another_document_is_refused_and_not_fetched(checker, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json", (tmp_path / "schema.json").as_uri()):
            for schema in ({"$ref": url}, {"not": {"$ref": url}}):
                with pytest.raises(RequestError, match=r"schema\.json"):
                    checker.check(build_grammar("json_schema", schema))
            checker.check(build_grammar("json_schema", {"$schema": url, "type": "null"}))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_schema_that_overflows_the_stack_is_relaxed(model, checker):
    links = {str(link): {"items": {"$ref": f"#/$defs/{link + 1}"}} for link in range(1500)}
    deep = {"$ref": "#/$defs/0", "$defs": links | {"1500": {"type": "null"}}}
    grammar = build_grammar("json_schema", deep)
    assert not checker.check_quickly(grammar)
    assert checker.check(grammar) == checker.recall(grammar) != grammar
    assert GrammarMatcher(model.compiler, checker.recall(grammar)).next_mask(0, model.tokenizer.encode("[[1]]").ids)


def test_a_regex_that_takes_too_long_is_refused_and_the_next_is_checked(checker):
    grammar = build_grammar("regex", "a?" * 30_000)
    for verdict in (checker.check, checker.recall):
        with pytest.raises(RequestError, match="simplify it"):
            verdict(grammar)
    checker.check(build_grammar("regex", "after"))


def test_a_verdict_is_remembered_for_its_own_tenant(checker):
    checker.check(grammar := build_grammar("regex", "private"), "one")
    assert (checker.recall(grammar, "one"), checker.recall(grammar, "other")) == (grammar, None)


def test_the_checker_replaces_its_process_and_leaves_none(config):
    def new_children():
        return [child for child in psutil.Process().children() if child not in before]

    before, checker = psutil.Process().children(), GrammarChecker(config)
    checker.check(build_grammar("regex", "a"))
    (process,) = new_children()
    process.kill()
    process.wait(30)
    checker.check(build_grammar("regex", "b"))
    checker.close()
    assert new_children() == []


@pytest.mark.parametrize("unnoticed", [False, True])
def test_stopped_processes_are_replaced_and_the_checks_get_their_verdicts(config, monkeypatch, unnoticed):
    monkeypatch.setattr(connection, "WATCH_S", 0.05)
    monkeypatch.setattr(connection, "STOPPED_S", 0.1)
    before, checker = psutil.Process().children(), GrammarChecker(config)
    with closing(checker):
        grammar = checker.check(build_grammar("json_schema", {"uniqueItems": True}))
        while not checker.validate_quickly(grammar, FinishedJson(ANSWER, "[]")):  # This leaves an idle process.
            pass
        (parent,) = set(psutil.Process().children()) - set(before)
        stopped = [parent, *parent.children()]
        for process in stopped:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        if unnoticed:  # The server is stopped just after it has been handed a connection.
            monkeypatch.setattr(psutil.Popen, "status", first_running(psutil.Popen.status))
        with pytest.raises(RequestError, match="non-unique"):
            checker.validate_quickly(grammar, finished := FinishedJson(ANSWER, "[1, 1]")) or checker.validate(
                grammar, finished
            )
        assert checker.check(other := build_grammar("regex", "new")) == other
        wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in stopped))


def first_running(status):
    calls = count()
    return lambda process: status(process) if next(calls) else psutil.STATUS_RUNNING


def test_a_model_without_an_end_token_refuses_grammars(config):
    with pytest.raises(RequestError, match="no end token"):
        GrammarMatcher(GrammarCompiler(replace(config, eos_token_ids=())), build_grammar("regex", "a"))


def test_llguidance_is_not_imported_until_a_grammar_is_used():
    imports = "import sys, llm_engine.text.processor, llm_engine.text.grammar.matcher; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", imports], text=True).split()
    assert not {"llguidance", "torch"} & set(modules)
