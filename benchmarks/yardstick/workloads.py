"""These fixed workloads run against any OpenAI-compatible server.

Prompts are random token ids, so nothing is cached by accident and no tokenizer is needed.
"""

import asyncio
import json
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import aiohttp

from benchmarks.yardstick import LONG_PROMPT_TOKENS, Figures


@dataclass
class Reply:
    """A reply holds the times at which its request was sent and each of its tokens arrived."""

    sent: float = field(default_factory=time.perf_counter)
    arrivals: list[float] = field(default_factory=list)

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def slow_gap_s(self) -> float:
        """Return the mean of the slowest tenth of the gaps between tokens."""
        gaps = sorted(b - a for a, b in pairwise(self.arrivals))
        return statistics.mean(gaps[-max(1, len(gaps) // 10) :])


class Client:
    def __init__(self, http: aiohttp.ClientSession, model: str, seed: int) -> None:
        self.http, self.model, self.random = http, model, random.Random(seed)

    def prompt(self, length: int) -> list[int]:
        return [self.random.randrange(1000, 30000) for _ in range(length)]

    async def complete(self, prompt: list[int], tokens: int, after_s: float = 0, into: Reply | None = None) -> Reply:
        """Stream exactly `tokens` tokens. A short or broken stream is an error, not a fast run."""
        await asyncio.sleep(after_s)
        body = {"model": self.model, "prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        reply, produced = into or Reply(), None
        async with self.http.post("/v1/completions", json=body) as response:
            if not response.ok:
                raise RuntimeError(f"the server answered {response.status}: {await response.text()}")
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                event = json.loads(line[6:])
                if event.get("choices"):
                    reply.arrivals.append(time.perf_counter())
                if event.get("usage"):
                    produced = event["usage"]["completion_tokens"]
        if produced != tokens:
            raise RuntimeError(f"asked for {tokens} tokens, got {produced}")
        return reply


async def single(client: Client) -> Figures:
    """Run one stream at a time, with 128 tokens in and 64 out."""
    replies = [await client.complete(client.prompt(128), 64) for _ in range(3)]
    per_token = statistics.median((r.arrivals[-1] - r.arrivals[0]) / 63 for r in replies)
    first = statistics.median(r.first_token_s for r in replies)
    return {"single.token_ms": per_token * 1e3, "single.first_token_ms": first * 1e3}


async def batch(client: Client) -> Figures:
    """Run 64 requests, 32 at a time, with 128 tokens in and 128 out."""
    slots = asyncio.Semaphore(32)

    async def one(prompt: list[int]) -> None:
        async with slots:
            await client.complete(prompt, 128)

    start = time.perf_counter()
    await asyncio.gather(*(one(client.prompt(128)) for _ in range(64)))
    return {"batch.output_tokens_per_s": 64 * 128 / (time.perf_counter() - start)}


async def stall(client: Client) -> Figures:
    """Keep eight streams decoding while five 1,536-token prompts come one after another."""
    streams = [Reply() for _ in range(8)]
    tasks = [asyncio.create_task(client.complete(client.prompt(32), 4000, into=r)) for r in streams]
    while min(len(r.arrivals) for r in streams) < 32 and not any(task.done() for task in tasks):
        await asyncio.sleep(0.05)
    documents = [await client.complete(client.prompt(1536), 4, after_s=0.5) for _ in range(5)]
    await asyncio.sleep(0.5)
    if ended := [task for task in tasks if not task.cancel()]:
        raise RuntimeError("a stream ended before the last long prompt") from ended[0].exception()
    await asyncio.gather(*tasks, return_exceptions=True)

    gaps = [gap for r in streams for gap in pairwise([*r.arrivals[16:], time.perf_counter()])]
    during = [{(a, b) for a, b in gaps if a < d.arrivals[-1] and b > d.sent} for d in documents]
    return {
        "stall.quiet_gap_ms": statistics.median(b - a for a, b in set(gaps).difference(*during)) * 1e3,
        # The freeze is the longest that any stream waited while a long prompt was served, as a median of the five.
        "stall.freeze_ms": statistics.median(max(b - a for a, b in met) for met in during) * 1e3,
        "stall.long_first_token_ms": statistics.median(d.first_token_s for d in documents) * 1e3,
    }


async def prefix(client: Client) -> Figures:
    """Ask four questions about one 1,536-token document."""
    document = client.prompt(1536)
    replies = [await client.complete(document + client.prompt(24), 4) for _ in range(4)]
    cold, warm = replies[0].first_token_s, statistics.median(r.first_token_s for r in replies[1:])
    return {"prefix.cold_first_token_ms": cold * 1e3, "prefix.warm_first_token_ms": warm * 1e3}


async def long(client: Client) -> Figures:
    """Run one stream, with 7,680 tokens in and 64 out."""
    reply = await client.complete(client.prompt(LONG_PROMPT_TOKENS), 64)
    per_token = (reply.arrivals[-1] - reply.arrivals[0]) / 63
    return {"long.first_token_ms": reply.first_token_s * 1e3, "long.token_ms": per_token * 1e3}


async def mixed(client: Client, rate: float, first_token_ms: float, gap_ms: float) -> Figures:
    """Send 60 Poisson arrivals at `rate` a second: three chats (128 in, 128 out) to one document (1,536 in, 32 out).

    Goodput is the highest rate at which 90% meet both objectives. The arrival pattern is always the same.
    """
    pattern = random.Random(0)
    shapes = pattern.sample([(128, 128)] * 45 + [(1536, 32)] * 15, 60)
    starts = list(accumulate(pattern.expovariate(1) for _ in shapes))
    requests = [
        client.complete(client.prompt(length), tokens, after_s=start / starts[-1] * 60 / rate)
        for (length, tokens), start in zip(shapes, starts, strict=True)
    ]
    replies = await asyncio.gather(*requests)
    met = sum(r.first_token_s * 1e3 <= first_token_ms and r.slow_gap_s * 1e3 <= gap_ms for r in replies)
    return {"mixed.met_percent": met / 60 * 100}


Workload = Callable[[Client], Awaitable[Figures]]
USUAL: Mapping[str, Workload] = {"single": single, "batch": batch, "stall": stall, "prefix": prefix}
FIXED: Mapping[str, Workload] = {**USUAL, "long": long}  # These take no settings.


async def measure(url: str, workloads: list[Workload], seed: int, record: Callable[[Figures], None]) -> None:
    """Warm the server up, then run the workloads in turn and record the figures of each as it ends."""
    # Each request gets a fresh connection, because some servers close theirs after a stream.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(sock_read=600)
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout) as http:
        async with http.get("/v1/models") as response:
            client = Client(http, (await response.json(content_type=None))["data"][0]["id"], seed)
        await asyncio.gather(*(client.complete(client.prompt(64), 8) for _ in range(4)))
        for workload in workloads:
            record(await workload(client))
