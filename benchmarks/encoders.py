"""Compare embeddings and reranking over HTTP with sentence-transformers in this process, in alternating rounds.

python -m benchmarks.encoders [--passages 512] [--per-call 128] [--rounds 5]

Both sides get the same calls, one after another. The client, the frontend and the router share the worker's cores.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import httpx
import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from clusterctl import Cluster
from clusterctl.bench.texts import PROMPTS

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "when will the rest of the order arrive"
TARGET_RATIO, TOLERANCE = 1.0, 1e-4

Run = Callable[[list[str]], np.ndarray]


def passages(count: int) -> list[str]:
    """Return runs of English words, whose number is log-normal with a median of 50, from 5 to 200."""
    rng, words = random.Random(0), 2 * " ".join((*PROMPTS["extract"], *PROMPTS["open-chat"])).split()
    lengths = [min(200, max(5, round(rng.lognormvariate(np.log(50), 0.7)))) for _ in range(count)]
    starts = [rng.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def embed(http: httpx.Client, texts: list[str]) -> np.ndarray:
    body = {"model": EMBEDDER, "input": texts, "truncate_prompt_tokens": -1}
    data = http.post("/v1/embeddings", json=body).raise_for_status().json()["data"]
    return np.array([each["embedding"] for each in data])


def rerank(http: httpx.Client, texts: list[str]) -> np.ndarray:
    body = {"model": RERANKER, "query": QUERY, "documents": texts}
    results = http.post("/v1/rerank", json=body).raise_for_status().json()["results"]
    return np.array([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])])


def compare(task: str, ours: Run, theirs: Run, calls: list[list[str]], rounds: int) -> None:
    """Print each side's median rate over the rounds, after a first call that is not timed."""
    rates: dict[Run, list[float]] = {ours: [], theirs: []}
    results = {run: run(calls[0]) for run in rates}
    for _ in range(rounds):
        for run in rates:
            start_s = time.perf_counter()
            results[run] = np.concatenate([run(texts) for texts in calls])
            rates[run].append(len(results[run]) / (time.perf_counter() - start_s))
    our_rate, their_rate = median(rates[ours]), median(rates[theirs])
    print(
        f"{task}: {our_rate:,.0f} passages/s over HTTP, {their_rate:,.0f} in sentence-transformers: "
        f"{our_rate / their_rate:.2f} times (target: at least {TARGET_RATIO}); "
        f"largest difference {np.abs(results[ours] - results[theirs]).max():.1e} (target: at most {TOLERANCE:.0e})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=512)
    parser.add_argument("--per-call", type=int, default=128, help="the passages in one call")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    texts = passages(args.passages)
    calls = [texts[first : first + args.per_call] for first in range(0, len(texts), args.per_call)]
    embedder, reranker = SentenceTransformer(EMBEDDER, device="cpu"), CrossEncoder(RERANKER, device="cpu")

    def predict(documents: list[str]) -> np.ndarray:
        return reranker.predict([(QUERY, document) for document in documents])

    with (
        Cluster(model=[EMBEDDER, RERANKER], device="cpu") as cluster,
        httpx.Client(base_url=cluster.http_url, timeout=600) as http,
    ):
        compare("Embeddings", partial(embed, http), embedder.encode, calls, args.rounds)
        compare("Reranking", partial(rerank, http), predict, calls, args.rounds)


if __name__ == "__main__":
    main()
