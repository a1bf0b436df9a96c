import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from clusterctl.bench.trace import read_trace
from clusterctl.bench.workloads import ceiling_tokens, schedule, synthetic
from clusterctl.errors import UsageError

LINES = [
    json.dumps({"timestamp": timestamp, "input_length": 512 * len(ids), "output_length": output, "hash_ids": ids})
    for timestamp, output, ids in [(0, 80, [0, 1, 2]), (1000, 0, [0, 1, 3, 4]), (4000, 9, [5, 1])]
]


def trace(tmp_path, content, block_tokens=64, count=None):
    (tmp_path / "trace.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(tmp_path / "trace.jsonl", block_tokens, count)


def test_arrivals_are_poisson_at_the_rate_asked_for():
    gaps = np.diff(schedule(synthetic("chat", 4000), rate=5))
    assert gaps.mean() == pytest.approx(0.2)
    assert [(gaps > 0.2 * k).mean() for k in (0.5, 1, 3)] == pytest.approx(np.exp([-0.5, -1, -3]), abs=0.025)


def test_a_single_request_is_sent_at_once():
    assert schedule(synthetic("chat", 1), rate=5) == [0]


def test_mixed_has_three_chats_to_a_document():
    shapes = Counter((request.prompt_tokens, request.output_tokens) for request in synthetic("mixed", 60))
    assert shapes == {(128, 128): 45, (1536, 32): 15}


def test_only_shared_prefix_repeats_itself_and_no_salt_repeats_another():
    shared = synthetic("shared-prefix", 40, input_tokens=100)
    assert len({request.symbols("a")[:100] for request in shared}) == 4
    assert len({request.symbols("a") for request in shared}) == 40
    assert ceiling_tokens(shared) == 36 * 100
    documents = synthetic("long-document", 40)
    assert len({request.symbols(salt)[:16] for request in documents for salt in "ab"}) == 80
    assert ceiling_tokens(documents) == 0


def test_a_trace_is_scaled_and_keeps_its_prefixes_and_gaps(tmp_path):
    requests = trace(tmp_path, "\n".join(LINES))
    assert [(request.prompt_tokens, request.output_tokens) for request in requests] == [(192, 10), (256, 1), (128, 2)]
    first, second, _ = (request.symbols("salt") for request in requests)
    assert first[:128] == second[:128] and first[128:144] != second[128:144]
    assert [later - earlier for earlier, later in pairwise(schedule(requests, rate=0.5))] == [1, 3]
    assert ceiling_tokens(requests) == 128  # id 1 after id 5 is another prefix


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n \n" + " \n\n".join(LINES) + "\n\n",
        "\n".join(reversed(LINES)),
        "\n".join(LINES).replace(": 80,", ": 80.0,").replace(": 1000,", ': "1000",'),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    assert trace(tmp_path, content, count=3) == trace(tmp_path, "\n".join(LINES))


def test_only_the_requests_asked_for_are_read(tmp_path):
    assert len(trace(tmp_path, "\n".join([*LINES, '{"cut off']), count=3)) == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "no requests"),
        (LINES[0].encode("utf-16"), "not UTF-8"),
        (LINES[0] + '\n\n{"timestamp": 1, "output_length": 1}', "line 3: .*hash_ids"),
        (LINES[0].replace("80", "-1"), "line 1: .*output_length"),
        (LINES[0].replace("[0, 1, 2]", "[]"), "line 1: .*hash_ids"),
        (LINES[0].replace(": 0,", ': "nan",'), "line 1: .*timestamp"),
        (f"[{','.join(LINES)}]", "each line must be a JSON object"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(tmp_path, content, cause):
    with pytest.raises(UsageError, match=cause):
        trace(tmp_path, content)


def test_each_turn_of_an_agent_extends_its_conversations_last_prompt():
    requests, last = synthetic("agent", 24), {}
    for request in requests:
        before = last.get(request.parts[1], request.parts[:2])
        assert request.parts[:-1] == before
        last[request.parts[1]] = request.parts
    assert sorted(sum(part.tokens for part in parts) for parts in last.values()) == [512 + 256 + 8 * 192] * 3
    assert ceiling_tokens(requests) == sum(each.prompt_tokens for each in requests) - (512 + 3 * 256 + 24 * 192)
