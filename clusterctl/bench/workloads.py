"""Define what is sent and when. A workload's lengths and arrivals are the same in every run; only its text differs."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import shake_128
from itertools import accumulate
from typing import Literal, NamedTuple

Workload = Literal["chat", "long-document", "shared-prefix", "agent", "mixed"]

SHARED_DOCUMENTS = 4
QUESTION_TOKENS = 24
AGENT_TURNS = 8
AGENT_SYSTEM_TOKENS, AGENT_TASK_TOKENS = 512, 256


class Part(NamedTuple):
    """A run of prompt tokens. Parts of one name have the same tokens."""

    name: str
    tokens: int


@dataclass(frozen=True)
class BenchRequest:
    """The lengths and the arrival of one request. Unless it has a real text, it gets one when it is sent."""

    parts: tuple[Part, ...]
    output_tokens: int
    arrival: float  # in any unit: `schedule` stretches the arrivals to a rate
    text: str = ""  # a real prompt; its lengths are then only an estimate and a limit

    @property
    def prompt_tokens(self) -> int:
        return sum(part.tokens for part in self.parts)

    def symbols(self, salt: str) -> bytes:
        """Return a pseudo-random byte for each prompt token. Under another salt, nothing that is cached matches."""
        return b"".join(shake_128(f"{salt}/{part.name}".encode()).digest(part.tokens) for part in self.parts)


class Shape(NamedTuple):
    """The lengths of one kind of request."""

    input_tokens: int
    output_tokens: int
    shared: bool = False  # the input is one of a few documents, and a new question follows it


_CHAT, _DOCUMENT = Shape(128, 128), Shape(1536, 32)
_SHAPES: dict[Workload, tuple[Shape, ...]] = {
    "chat": (_CHAT,),
    "long-document": (_DOCUMENT,),
    "shared-prefix": (_DOCUMENT._replace(shared=True),),
    "agent": (Shape(192, 32),),  # what each turn adds
    "mixed": (_CHAT, _CHAT, _CHAT, _DOCUMENT),
}


def synthetic(
    workload: Workload, count: int, input_tokens: int | None = None, output_tokens: int | None = None
) -> list[BenchRequest]:
    """Make `count` requests with Poisson arrivals."""
    pattern, kinds = random.Random(0), _SHAPES[workload]
    shapes = pattern.sample([kinds[index % len(kinds)] for index in range(count)], count)
    arrivals = list(accumulate(pattern.expovariate(1) for _ in shapes))
    conversations = _agent_turns(count, pattern) if workload == "agent" else []
    requests = []
    for index, shape in enumerate(shapes):
        length = input_tokens or shape.input_tokens
        parts: tuple[Part, ...] = (Part(f"request {index}", length),)
        if shape.shared:
            document = Part(f"document {pattern.randrange(SHARED_DOCUMENTS)}", length)
            parts = (document, Part(f"request {index}", QUESTION_TOKENS))
        elif conversations:
            name, turn = conversations[index]
            history = (Part(f"{name}, turn {earlier}", length) for earlier in range(turn + 1))
            parts = (Part("system", AGENT_SYSTEM_TOKENS), Part(name, AGENT_TASK_TOKENS), *history)
        requests.append(BenchRequest(parts, output_tokens or shape.output_tokens, arrivals[index]))
    return requests


def _agent_turns(count: int, pattern: random.Random) -> list[tuple[str, int]]:
    """Give each request a conversation and a turn in it. All conversations are under way at once, in random order."""
    turns: Counter[int] = Counter()
    order = []
    for conversation in pattern.sample([index // AGENT_TURNS for index in range(count)], count):
        order.append((f"conversation {conversation}", turns[conversation]))
        turns[conversation] += 1
    return order


def schedule(requests: Sequence[BenchRequest], rate: float) -> list[float]:
    """Return the seconds from the start to each request, so that the mean gap is 1 / `rate`."""
    first, span = requests[0].arrival, requests[-1].arrival - requests[0].arrival
    stretch = (len(requests) - 1) / rate / span if span else 0.0
    return [(request.arrival - first) * stretch for request in requests]


def ceiling_tokens(requests: Sequence[BenchRequest]) -> int:
    """Count the prompt tokens that a cache which never forgot would hit, with the requests one after another."""
    prefixes: dict[tuple[int, Part], int] = {}  # (the prefix before, a part) -> the prefix that they make
    hits = 0
    for request in requests:
        prefix = -1
        for part in request.parts:
            if (prefix, part) in prefixes:
                hits += part.tokens
            prefix = prefixes.setdefault((prefix, part), len(prefixes))
    return hits


def typical(requests: Sequence[BenchRequest]) -> BenchRequest:
    """Make a request of the mean lengths."""
    prompt_tokens = sum(request.prompt_tokens for request in requests) // len(requests)
    output_tokens = sum(request.output_tokens for request in requests) // len(requests)
    return replace(requests[0], parts=(Part("typical", prompt_tokens),), output_tokens=output_tokens)
