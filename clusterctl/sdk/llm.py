"""`LLM` runs offline batches on an engine in the caller's own process, with no Ray and no store."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from os import PathLike, fspath
from typing import Any, Literal, Self, overload

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from clusterctl.errors import UsageError
from clusterctl.sdk.llm_options import checked_options
from clusterctl.sdk.replies import Embeddings, RankedDocument, Ranking, Reply, Sample, TokenLogprob, Usage
from clusterctl.sdk.requests import Messages, Prompt, chat_request, embedding_request, prompt_request, rerank_request
from llm_engine.checkpoint.source.find import check_local_model
from llm_engine.config import DEFAULT_MODEL, EngineOptions
from llm_engine.core.engine import Engine, EngineOutput
from llm_engine.core.gpu_memory import measure_worker_bytes
from llm_engine.core.loader import prepare_model, quantize_model
from llm_engine.planning.plan import plan_engine
from llm_engine.spec.adapters import join_adapters
from llm_engine.spec.errors import RequestError, StartError, WeightsError
from llm_engine.spec.request import EngineRequest
from llm_engine.spec.sampling import Token
from llm_engine.text.detokenizer import ProcessedRequest
from llm_engine.text.embedding import EmbeddingProcessor, longest_first_order
from llm_engine.text.grammar.checker import GrammarChecker
from llm_engine.text.image_fetch import remote_images, with_fetched_files
from llm_engine.text.processor import TextProcessor
from llm_engine.text.request import Chat, Request, SamplingParams
from llm_engine.text.reranking import prepare_pairs, rank
from llm_engine.text.result import CompletionOutput
from llm_engine.updates.updater import NewWeights, WeightUpdater
from llm_engine.vision.urls import AllowedHosts

log = logging.getLogger(__name__)
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """An `LLM` loads a model into this process. It gives the tokens that a cluster with the same settings gives.

    Args:
        model: A hub id, a folder, a GGUF file, or `REPO:TYPE` for a GGUF file on the hub.
        tokenizer: A hub id or a folder with a tokenizer to use in place of the model's.
        lora: The folder or hub id of each LoRA adapter, by the name that a call's `model` then takes.
        speculate: "auto", "off", "ngram" or a draft model, as `up --speculate`.
        chat_template: Jinja text to use in place of the checkpoint's template.
        tool_call_parser: As `up --tool-call-parser`.
        allowed_media_domains: The hosts that the URLs of images may be fetched from. There are none by default.
        **engine_options: revision, device, dtype, quantization, draft_quantization, kv_cache_dtype, max_model_len,
            token_budget, max_num_seqs, num_blocks, memory, instruction_set, gpu_memory_utilization, enforce_eager and
            max_images, as the flags of `up`; and prefix_cache.

    Raises:
        UsageError: There is no such option.
        StartError: The model cannot be loaded as asked.
    """

    def __init__(
        self,
        model: str | PathLike[str] = DEFAULT_MODEL,
        *,
        tokenizer: str | PathLike[str] | None = None,
        lora: Mapping[str, str | PathLike[str]] | Sequence[str] = (),
        speculate: str | PathLike[str] = "auto",
        chat_template: str | None = None,
        tool_call_parser: str = "auto",
        allowed_media_domains: str | Sequence[str] = (),
        **engine_options: Any,
    ) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False)
        domains = [allowed_media_domains] if isinstance(allowed_media_domains, str) else allowed_media_domains
        self._media_hosts = AllowedHosts(domains)
        tokenizer = None if tokenizer is None else fspath(tokenizer)
        engine_options = checked_options(engine_options)
        engine_options["speculate"] = fspath(speculate) if isinstance(speculate, PathLike) else speculate
        options = EngineOptions(fspath(model), tokenizer=tokenizer, lora=join_adapters(lora), **engine_options)
        check_local_model(options)
        config = plan_engine(options, measure=measure_worker_bytes)
        self._text = TextProcessor(config, chat_template, tool_call_parser)
        for note in (*config.notes, *self._text.notes):
            log.warning(note)
        self._grammars = GrammarChecker(config)
        self._embedder = EmbeddingProcessor(config, self._text)
        quantize_model(config, self._console.print)
        prepare_model(config)
        self._engine: Engine | None = Engine(config)
        self._weights = WeightUpdater(config)
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model and its KV pool."""
        with self._lock:
            if self._engine:
                self._engine.close()
                self._engine = None
            self._weights.close()
            self._grammars.close()

    @overload
    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        progress: bool = True,
        return_exceptions: Literal[False] = False,
        **options: Any,
    ) -> list[Reply]: ...

    @overload
    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        progress: bool = True,
        return_exceptions: bool,
        **options: Any,
    ) -> list[Reply | RequestError]: ...

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        progress: bool = True,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[Reply] | list[Reply | RequestError]:
        """Continue one prompt or many, with no chat template, and give a reply for each, in order.

        `params` is one for all the prompts, or one for each. `options` are those of `Client.generate`.
        As in vLLM, `params` may be given as `sampling_params`, and `progress` as `use_tqdm`.
        An invalid prompt raises RequestError before any is run. With `return_exceptions`, a prompt that is invalid
        or fails gets its RequestError in place of a reply, and the others go on.
        """
        single = isinstance(prompts, str | Mapping) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
        return self._run(prompt_request, [prompts] if single else prompts, params, options, progress, return_exceptions)

    @overload
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
        progress: bool = True,
        return_exceptions: Literal[False] = False,
        **options: Any,
    ) -> list[Reply]: ...

    @overload
    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
        progress: bool = True,
        return_exceptions: bool,
        **options: Any,
    ) -> list[Reply | RequestError]: ...

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
        progress: bool = True,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[Reply] | list[Reply | RequestError]:
        """Answer one conversation or many, like `generate`. `options` are those of `Client.chat`."""
        many = isinstance(messages, Sequence) and all(isinstance(item, list | tuple) for item in messages)
        conversations = messages if many and messages != "" else [messages]
        return self._run(chat_request, conversations, params, options, progress, return_exceptions)

    def embed(self, inputs: Prompt | Sequence[Prompt], *, progress: bool = True, **options: Any) -> Embeddings:
        """Return a vector for one input or for each of many. `options` are those of `Client.embed`.

        An invalid input raises RequestError before any is run.
        """
        progress = options.pop("use_tqdm", progress)
        request = embedding_request(inputs, options)
        outputs, usage, fingerprint = self._pool(self._embedder.prepare(request), progress)
        vectors = [self._embedder.vector(each, request.dimensions).tolist() for each in outputs]
        return Embeddings(vectors, [], usage, "", fingerprint)

    def rerank(self, query: str, documents: Sequence[str], *, progress: bool = True, **options: Any) -> Ranking:
        """Return the documents in the order of their relevance to the query. `options` are those of `Client.rerank`."""
        request = rerank_request(query, documents, options)
        scores, usage, fingerprint = self._pool(prepare_pairs(self._text, request), progress)
        results = [RankedDocument(at, score, request.documents[at]) for at, score in rank(scores, request.top_n)]
        return Ranking(results, usage, "", fingerprint)

    def _pool(self, prepared: list[EngineRequest], progress: bool) -> tuple[list[bytes], Usage, str]:
        """Return the engine's vector or score for each input, with the usage and the system fingerprint."""
        order = longest_first_order(prepared)
        pooled = [b""] * len(prepared)
        cached_tokens = 0
        with (
            self._lock,
            self._progress_bar("inputs", progress) as bar,
            closing(self._open_engine().generate([prepared[place] for place in order])) as outputs,
        ):
            for output in bar.track(outputs, len(prepared)):
                pooled[order[output.prompt]] = output.embedding
                cached_tokens += output.cached_tokens
            fingerprint = self._weights.system_fingerprint(prepared[0].adapter)
        prompt_tokens = sum(len(each.prompt_token_ids) for each in prepared)
        return pooled, Usage(prompt_tokens, 0, cached_tokens), fingerprint

    def update_weights(self, weights: NewWeights) -> None:
        """Copy new values over some or all of the weights, after any batch that is running. No older KV is hit again.

        Args:
            weights: A checkpoint's folder, a mapping such as `model.state_dict()`, or pairs such as
                `model.named_parameters()`, of torch tensors or NumPy arrays.

        Raises:
            UsageError: They do not fit the model, or it is quantised. Nothing has changed.
        """
        if isinstance(weights, Iterator):
            weights = list(weights)  # The caller's code runs without the lock.
        with self._lock:
            try:
                self._weights.update(self._open_engine(), weights)
            except (WeightsError, StartError) as error:
                raise UsageError(str(error)) from None

    def _progress_bar(self, label: str, shown: bool) -> Progress:
        columns = (BarColumn(), MofNCompleteColumn(), label, TimeElapsedColumn())
        return Progress(*columns, console=self._console, disable=not shown, redirect_stdout=False)

    def _open_engine(self) -> Engine:
        if self._engine is None:
            raise UsageError("this LLM is closed; make a new one")
        return self._engine

    def _run(
        self,
        make_request: Callable[..., Request],
        prompts: Sequence[Any],
        params: Params,
        options: dict[str, Any],
        progress: bool,
        return_exceptions: bool,
    ) -> list[Reply | RequestError]:
        """Validate every prompt, and then run them as one batch."""
        progress = options.pop("use_tqdm", progress)
        if params is None:
            params = options.pop("sampling_params", None)
        listed = params if isinstance(params, Sequence) else [params] * len(prompts)
        if len(listed) != len(prompts):
            message = f"there are {len(prompts)} prompts and {len(listed)} SamplingParams; give one, or one for each"
            raise RequestError("invalid_request", message)
        with self._lock:
            engine = self._open_engine()
            answers: list[_Answer | RequestError] = []
            for index, (prompt, own_params) in enumerate(zip(prompts, listed, strict=True)):
                try:
                    prepared = self._text.prepare(self._with_files(make_request(prompt, own_params, options)))
                    if grammar := prepared.engine_request.sampling.grammar:
                        prepared = prepared.with_grammar(self._grammars.check(grammar))
                    fingerprint = self._weights.system_fingerprint(prepared.engine_request.adapter)
                    answers.append(_Answer(self._text, self._grammars, prepared, fingerprint))
                except RequestError as error:
                    if not return_exceptions:
                        raise RequestError(error.code, f"prompt {index}: {error}", error.param) from None
                    answers.append(error.with_traceback(None))
            valid = [answer for answer in answers if isinstance(answer, _Answer)]
            self._run_batch(engine, valid, progress, return_exceptions)
        return [answer.error or answer.reply() if isinstance(answer, _Answer) else answer for answer in answers]

    def _with_files(self, request: Request) -> Request:
        """Return a request with the files of the images at its URLs."""
        chat = request.prompt
        if not isinstance(chat, Chat) or not (remote := remote_images(chat, self._text.images(chat))):
            return request
        with ThreadPoolExecutor(1) as thread:  # The caller's thread may run an event loop, as in a notebook.
            fetching = thread.submit(asyncio.run, with_fetched_files(chat, remote, self._media_hosts))
            return replace(request, prompt=fetching.result())

    def _run_batch(self, engine: Engine, answers: list["_Answer"], progress: bool, keep_errors: bool) -> None:
        def fail(prompt: int, error: RequestError) -> None:
            answers[prompt].error = error.with_traceback(None)

        files = {digest: file for answer in answers for digest, file in answer.image_files.items()}
        outputs = engine.generate([answer.request for answer in answers], fail if keep_errors else None, files)
        with self._progress_bar("samples, {task.fields[tokens]:,} tokens", progress) as bar, closing(outputs):
            task = bar.add_task("", total=sum(answer.request.n for answer in answers), tokens=0)
            for num_tokens, output in enumerate(outputs, 1):
                try:
                    finished = answers[output.prompt].add(output)
                except RequestError as error:
                    if not keep_errors:
                        raise RequestError(error.code, f"prompt {output.prompt}: {error}") from None
                    fail(output.prompt, error)
                    engine.stop(output.prompt)
                    continue
                if finished and not output.finish_reason:  # Its text has ended it, as with a stop string.
                    engine.stop(output.prompt, output.sample)
                bar.update(task, advance=1 if finished else 0, tokens=num_tokens)


class _Answer:
    """The samples of one prompt, as they grow."""

    def __init__(
        self, text: TextProcessor, grammars: GrammarChecker, prepared: ProcessedRequest, system_fingerprint: str
    ) -> None:
        self.request, self._grammars = prepared.engine_request, grammars
        self.image_files = prepared.image_files
        self._system_fingerprint = system_fingerprint
        self.error: RequestError | None = None
        self._token_text = text.tokenizer.token_text
        self._detokenizers = [text.detokenizer(prepared, index) for index in range(self.request.n)]
        self._choices = [CompletionOutput(index) for index in range(self.request.n)]
        self._first: EngineOutput | None = None

    def add(self, output: EngineOutput) -> bool:
        """Take a token, and return whether its sample has finished. Raise RequestError if it fails its schema."""
        self._first = self._first or output
        delta = self._detokenizers[output.sample].decode(output.token, output.finish_reason)
        for finished in delta.unchecked:
            grammar = self.request.sampling.grammar
            assert grammar
            if not self._grammars.validate_quickly(grammar, finished):
                self._grammars.validate(grammar, finished)
        self._choices[output.sample].add(delta)
        return delta.finish_reason is not None

    def reply(self) -> Reply:
        assert self._first, "every sample has an output"
        samples = [self._sample(choice) for choice in self._choices]
        scored = []
        if self.request.sampling.prompt_logprobs is not None:
            scored = [Token(self.request.prompt_token_ids[0]), *self._first.prompt_logprobs]
        completion_tokens = sum(len(sample.token_ids) for sample in samples)
        reasoning_tokens = sum(choice.reasoning_tokens for choice in self._choices)
        prompt_tokens = len(self.request.prompt_token_ids)
        return Reply(
            **vars(samples[0]),
            samples=samples,
            prompt_logprobs=[self._logprob(token) for token in scored],
            usage=Usage(prompt_tokens, completion_tokens, self._first.cached_tokens, reasoning_tokens),
            request_id="",
            system_fingerprint=self._system_fingerprint,
        )

    def _sample(self, choice: CompletionOutput) -> Sample:
        return Sample(
            text=choice.text,
            reasoning=choice.reasoning,
            tool_calls=choice.tool_calls,
            token_ids=[token.id for token in choice.tokens],
            logprobs=[self._logprob(token) for token in choice.tokens if token.logprob is not None],
            finish_reason=choice.finish_reason or "",
            stop_reason=choice.stop_reason,
            route=None,
        )

    def _logprob(self, token: Token) -> TokenLogprob:
        top = [self._logprob(Token(*other)) for other in token.top]
        return TokenLogprob(token.id, self._token_text(token.id), token.logprob, top)
