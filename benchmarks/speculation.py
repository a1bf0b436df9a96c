"""Measure what speculation gains on one stream of real text, against `--speculate off` in the same run.

    python -m benchmarks.speculation [--workloads edit,chat-draft] [--prompts N] [--draft-quantization int8]

The engines share this process and the weights, and take turns prompt by prompt, so that a slow spell of the host
slows them all. No index has seen a prompt before. A rate counts the tokens after the first, and every answer must
equal that of `off`. Exits 1 if a target is missed.
"""

import argparse
import time
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from clusterctl.bench.texts import MAX_OUTPUT_TOKENS, PROMPTS, TextWorkload
from llm_engine.config import DEFAULT_MODEL, EngineOptions
from llm_engine.core.engine import Engine
from llm_engine.core.loader import prepare_model
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.request import EngineRequest
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat, Request, SamplingParams


class Workload(NamedTuple):
    """A workload is one row of the table."""

    title: str
    texts: TextWorkload
    prompts: int  # by default, the first so many
    temperature: float
    uses_draft_model: bool
    target: float


WORKLOADS = {
    "edit": Workload("Returning a file with a small edit", "edit", 2, 0.0, False, 2.5),
    "extract": Workload("Extraction and JSON from a document", "extract", 2, 0.0, False, 1.6),
    "chat-draft": Workload("Open chat with the draft model, greedy", "open-chat", 2, 0.0, True, 1.5),
    "chat-draft-0.7": Workload("Open chat with the draft model, at temperature 0.7", "open-chat", 2, 0.7, True, 1.3),
    "chat-free": Workload("Open chat with free drafts alone", "open-chat", 2, 0.0, False, 0.97),
}


@dataclass
class Answer:
    """An answer has its tokens, and the time from the first of them to the last."""

    token_ids: list[int]
    seconds: float
    ended: bool  # by itself


def answer(engine: Engine, request: EngineRequest) -> Answer:
    outputs = [(output, time.perf_counter()) for output in engine.generate([request])]
    token_ids = [output.token.id for output, _ in outputs if output.token]
    return Answer(token_ids, outputs[-1][1] - outputs[0][1], outputs[-1][0].finish_reason == "stop")


def rate(answers: list[Answer]) -> float:
    return sum(len(each.token_ids) - 1 for each in answers) / sum(each.seconds for each in answers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--draft-model", default=DEFAULT_MODEL)
    parser.add_argument("--draft-quantization", default="int8")
    parser.add_argument("--workloads", default=",".join(WORKLOADS), help="default: %(default)s")
    parser.add_argument("--prompts", type=int, help="of each workload; edit and extract have 4, and the chats 12")
    arguments = parser.parse_args()
    if unknown := set(names := arguments.workloads.split(",")) - WORKLOADS.keys():
        parser.error(f"there is no workload {unknown.pop()}")
    options = EngineOptions(
        arguments.model, device="cpu", quantization=arguments.quantization, max_model_len=1024, num_blocks=128
    )
    text = TextProcessor(plan_engine(options))

    @cache
    def engine(speculate: str, draft_quantization: str = "none") -> Engine:
        config = plan_engine(replace(options, speculate=speculate, draft_quantization=draft_quantization))  # type: ignore[arg-type]
        prepare_model(config)
        answer(started := Engine(config), request("Count to three.", 0.0, 0, most_tokens=4))
        return started

    @cache
    def plain_answer(prompt: str, temperature: float, seed: int) -> Answer:
        return answer(engine("off"), request(prompt, temperature, seed))

    def request(prompt: str, temperature: float, seed: int, most_tokens: int = MAX_OUTPUT_TOKENS) -> EngineRequest:
        params = SamplingParams(temperature=temperature, seed=seed, max_tokens=most_tokens)
        chat = Chat([{"role": "user", "content": prompt}])
        return text.prepare(Request(chat, params, cache_salt=str(time.time_ns()))).engine_request

    print(f"{arguments.model}; the draft model is {arguments.draft_model}, quantised: {arguments.draft_quantization}\n")
    print("| Workload | Tokens | `off`, tokens/s | Speculating | Ratio | Target |\n" + "| --- " * 6 + "|")
    missed = False
    for workload in map(WORKLOADS.__getitem__, names):
        drafts = (arguments.draft_model, arguments.draft_quantization) if workload.uses_draft_model else ("auto",)
        plain, drafted = [], []
        for seed, prompt in enumerate(PROMPTS[workload.texts][: arguments.prompts or workload.prompts]):
            plain.append(plain_answer(prompt, workload.temperature, seed))
            drafted.append(answer(engine(*drafts), request(prompt, workload.temperature, seed)))
            assert drafted[-1].token_ids == plain[-1].token_ids, f"speculation changed the answer to {prompt!r}"
        ratio, tokens = rate(drafted) / rate(plain), sum(len(each.token_ids) for each in plain)
        missed |= ratio < workload.target
        cut = "" if all(each.ended for each in plain) else " (an answer did not end by itself)"
        figures = f"{tokens} | {rate(plain):.1f} | {rate(drafted):.1f} | {ratio:.2f}"
        print(f"| {workload.title}{cut} | {figures} | {workload.target} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
