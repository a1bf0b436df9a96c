"""The one request path under every frontend: it validates, tokenizes and submits a request, and returns a reply.

A frontend only translates: its own format into `Request` records, and the deltas of the `ReplyStream` back.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TypeVar

from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.text import limits, params
from llm_engine.text.detokenizer import ProcessedRequest
from llm_engine.text.embedding import EmbeddingProcessor
from llm_engine.text.grammar.checker import GrammarChecker
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat, EmbeddingRequest, Prompt, Request, RerankRequest
from llm_engine.text.reranking import prepare_pairs, rank
from llm_engine.text.result import FinishedJson, Usage
from llm_engine.weights_id import system_fingerprint, weights_id
from router.catalog import Deployment
from router.frontend.client_call import ClientCall
from router.frontend.embeddings import Embeddings, PooledAnswer, Ranking, inputs_at_once, run_all
from router.frontend.executor import FairExecutor
from router.frontend.generation import AnswerSoFar, Generation
from router.frontend.image_fetcher import ImageFetcher
from router.frontend.logprobs import limit_logprobs
from router.frontend.reply import ReplyStream
from router.frontend.router_client import RouterClient

T = TypeVar("T")
BURST_REQUESTS = 1024
"""So many more than `--max-queued` may wait for a thread, since part of a burst goes straight to the workers."""


class Inference:
    """One deployment's request path, which the frontends call on their event loop. Every refusal is a RequestError."""

    def __init__(self, deployment: Deployment, router: RouterClient, share_cache: bool, fetcher: ImageFetcher) -> None:
        """Load the tokenizer, which blocks. Raise StartError if that fails."""
        self.deployment, self.config = deployment, deployment.config
        self.text = TextProcessor(
            self.config, deployment.chat.template, deployment.chat.tool_call_parser, deployment.names
        )
        self._embedder = EmbeddingProcessor(self.config, self.text)
        self._router, self._share_cache, self._fetcher = router, share_cache, fetcher
        self._grammars = GrammarChecker(self.config)
        # Each kind of blocking work has its own threads, so none holds up another.
        executor = partial(FairExecutor, max_waiting=deployment.dispatch.max_queued + BURST_REQUESTS)
        self._prompt_executor = executor("tokenizing", threads=4)
        self._quick_check_executor = executor("grammar checks", threads=4)
        self._slow_check_executor = executor("checks of slow grammars", threads=1)
        self._tokenize_executor = executor("the tokenizer", threads=1)
        self._image_executor = executor("image checks", threads=2)

    @property
    def _executors(self) -> list[FairExecutor]:
        checks = [self._quick_check_executor, self._slow_check_executor]
        return [self._prompt_executor, *checks, self._tokenize_executor, self._image_executor]

    def follow(self, deployment: Deployment) -> None:
        """Take a later record of the deployment. Requests that have been prepared keep their adapters."""
        if deployment is not self.deployment:
            self.deployment = deployment
            self.text.models.set_adapters(deployment.config.adapters)
            for executor in self._executors:
                executor.max_waiting = deployment.dispatch.max_queued + BURST_REQUESTS

    async def start(
        self,
        requests: Sequence[Request],
        call: ClientCall,
        timeout_s: float | None = None,
        so_far: AnswerSoFar | None = None,
    ) -> ReplyStream:
        """Admit all of `requests`, which share one n, or none. A single one may go on from an answer `so_far`."""
        with self.text.models.resolving(), ExitStack() as admitted:
            prompts = await self._prepare(requests, call)
            if so_far:
                so_far.check_weights(weights_id(self.config, prompts[0].engine_request.adapter))
                await self._prompt_executor.run(
                    call.caller.tenant, partial(so_far.check, prompts[0].engine_request, self.config.vocab_size)
                )
            owned = self._own([replace(prompt.engine_request, timeout_s=timeout_s) for prompt in prompts], call)
            generations = [
                admitted.enter_context(self._router.submit(request, so_far, prompt.image_files))
                for request, prompt in zip(owned, prompts, strict=True)
            ]
            fingerprint = system_fingerprint(self.config, owned[0].adapter)
            reply = ReplyStream(call.id, fingerprint, self.text, prompts, generations, partial(self._validate, call))
            if so_far:
                await asyncio.to_thread(reply.replay, so_far)
            admitted.pop_all()
        call.prompts = {each.request.id: each.progress for each in generations}
        return reply

    async def embed(self, request: EmbeddingRequest, call: ClientCall) -> Embeddings:
        """Return the embeddings of all the request's inputs, or of none. Cancelling the call cancels them."""
        limits.check_count(len(request.inputs), limits.MAX_INPUTS, "inputs", "input")
        answer, outputs = await self._pool(partial(self._embedder.prepare, request), request.priority, call)
        return Embeddings(**vars(answer), vectors=[self._embedder.vector(each, request.dimensions) for each in outputs])

    async def rerank(self, request: RerankRequest, call: ClientCall) -> Ranking:
        """Return the request's documents in the order of their scores. Cancelling the call cancels them."""
        limits.check_count(len(request.documents), limits.MAX_INPUTS, "documents", "documents")
        prepare = partial(prepare_pairs, self.text, request)
        answer, scores = await self._pool(prepare, request.priority, call)
        return Ranking(**vars(answer), results=rank(scores, request.top_n))

    async def _pool(
        self, prepare: Callable[[], list[EngineRequest]], priority: int, call: ClientCall
    ) -> tuple[PooledAnswer, list[bytes]]:
        """Run the inputs that `prepare` gives, and return the engine's output for each."""
        call.check_room(self._router, priority)

        def submit(one_input: EngineRequest) -> Generation:
            generation = self._router.submit(one_input)
            call.prompts[one_input.id] = generation.progress
            return generation

        with self.text.models.resolving():
            inputs = self._own(await self._prompt_executor.run(call.caller.tenant, prepare), call)
            done = await run_all(inputs, submit, inputs_at_once(self.config, inputs))
        routes = [generation.routes[0] for generation in done]
        usage = Usage(sum(len(each.prompt_token_ids) for each in inputs), 0, sum(r.cached_tokens for r in routes))
        adapter = inputs[0].adapter
        answer = PooledAnswer(call.id, routes, usage, adapter, system_fingerprint(self.config, adapter))
        return answer, [generation.embedding for generation in done]

    def adapters_in_use(self) -> set[str]:
        """Return the ids of the LoRA adapters that this frontend's requests have, or may yet get."""
        return self.text.models.reachable_ids() | self._router.adapters_in_use(self.deployment.id)

    async def tokenize(self, prompt: Prompt, call: ClientCall, add_special_tokens: bool | None = None) -> list[int]:
        prompt, executor = await self._with_images(prompt, call, self._tokenize_executor)
        tokenize = partial(self.text.tokenize, prompt, add_special_tokens, self._cache_tenant(call))
        return await executor.run(call.caller.tenant, tokenize)

    async def detokenize(self, token_ids: Sequence[int], call: ClientCall) -> str:
        return await self._tokenize_executor.run(call.caller.tenant, lambda: self.text.detokenize(token_ids))

    def close(self) -> None:
        for executor in self._executors:
            executor.close()
        self._grammars.close()

    def _cache_tenant(self, call: ClientCall) -> str:
        return "" if self._share_cache else call.caller.tenant

    def _own(self, requests: Sequence[EngineRequest], call: ClientCall) -> list[EngineRequest]:
        return call.own(requests, self._cache_tenant(call), self._router)

    async def _prepare(self, requests: Sequence[Request], call: ClientCall) -> list[ProcessedRequest]:
        """Validate and tokenize the requests off the event loop, and check their grammars."""
        if not requests:
            raise RequestError("invalid_request", "the list of prompts is empty; send at least one", "prompt")
        limits.check_count(len(requests), limits.MAX_PROMPTS, "prompts", "prompt")
        n = params.sample_count(requests[0].params, self.config)
        limits.check_count(len(requests) * n, limits.MAX_CHOICES, "choices over all its prompts", "n")
        # Before any work is spent on a request that would be refused anyway.
        call.check_room(self._router, requests[0].priority)
        first, *others = requests  # A chat comes alone.
        prompt, executor = await self._with_images(first.prompt, call, self._prompt_executor, first.priority)
        prepare = partial(self.text.prepare, cache_tenant=self._cache_tenant(call))
        prompts = await executor.run(
            call.caller.tenant, lambda: list(map(prepare, [replace(first, prompt=prompt), *others]))
        )
        return [await self._check_grammar(prompt, call) for prompt in limit_logprobs(prompts)]

    async def _with_images(
        self, prompt: Prompt, call: ClientCall, executor: FairExecutor, priority: int | None = None
    ) -> tuple[Prompt, FairExecutor]:
        """Return a prompt with its images' files, and the executor to tokenize it on, which for text is `executor`."""
        if not (self.config.vision and isinstance(prompt, Chat)):
            return prompt, executor
        if not (images := await executor.run(call.caller.tenant, partial(self.text.images, prompt))):
            return prompt, executor
        return await self._fetcher.fetch(prompt, images, call, priority), self._image_executor

    async def _check_grammar(self, prompt: ProcessedRequest, call: ClientCall) -> ProcessedRequest:
        """Return a request with a grammar that can be enforced, or refuse it."""
        if not (grammar := prompt.engine_request.sampling.grammar):
            return prompt
        tenant = self._cache_tenant(call)
        quick = partial(self._grammars.check_quickly, grammar, tenant)
        slow = partial(self._grammars.check, grammar, tenant)
        checked = self._grammars.recall(grammar, tenant) or await self._run_check(call, prompt, quick, slow)
        return prompt.with_grammar(checked)

    async def _validate(self, call: ClientCall, prompt: ProcessedRequest, finished: FinishedJson) -> None:
        """Raise RequestError unless an answer or a call fits its whole schema."""
        grammar = prompt.engine_request.sampling.grammar
        assert grammar
        quick = partial(self._grammars.validate_quickly, grammar, finished)
        await self._run_check(call, prompt, quick, partial(self._grammars.validate, grammar, finished))

    async def _run_check(
        self, call: ClientCall, prompt: ProcessedRequest, quick: Callable[[], T | None], slow: Callable[[], T]
    ) -> T:
        """Return the quick check's result. Without one, run the slow check on threads where it holds up no other."""
        settings, tenant = self.deployment.dispatch, call.caller.tenant
        try:
            async with asyncio.timeout(settings.timeout_s(prompt.engine_request)):
                result = await self._quick_check_executor.run(tenant, quick)
                return result or await self._slow_check_executor.run(tenant, slow)
        except TimeoutError:
            raise settings.deadline_error(prompt.engine_request) from None
