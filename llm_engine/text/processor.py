"""The text processor turns a user's request into an engine request. The router and `LLM` validate here alone."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from llm_engine.config import EngineConfig
from llm_engine.spec.errors import RequestError
from llm_engine.spec.request import EngineRequest
from llm_engine.text import limits, params
from llm_engine.text.answer_grammar import AnswerRules
from llm_engine.text.chat_format import ChatFormat, load_chat_formats, start_notes
from llm_engine.text.chat_images import ChatImage, shown_images, with_image_marks
from llm_engine.text.detokenizer import Detokenizer, ProcessedRequest
from llm_engine.text.grammar.build import requested_constraint
from llm_engine.text.image_tokens import CheckedImage, ImageProcessor, counting_images
from llm_engine.text.infill import detect_infill_format, without_opening_space
from llm_engine.text.messages import Message, Tool, convert, read_messages, template_message, template_tool
from llm_engine.text.pairs import pair_encoder
from llm_engine.text.prediction import prediction_token_ids
from llm_engine.text.reasoning import expected_reasoning
from llm_engine.text.request import Chat, Prompt, Request
from llm_engine.text.served_models import ServedModels
from llm_engine.text.surrogates import replace_lone_surrogates
from llm_engine.text.tasks import wrong_task
from llm_engine.text.tokenizer import Tokenizer, prepare_tokenizer
from llm_engine.text.tools.plan import plan_tools


class _Rendered(NamedTuple):
    """A chat as the template wrote it, with the format and the tools that were used."""

    text: str
    format: ChatFormat
    tools: list[Tool]
    continued: str  # the text of the final message, if the model is to continue it
    images: Sequence[CheckedImage] = ()  # in the order in which they stand
    cuts: Sequence[int] = ()  # the offsets in the text that no token may span


class TextProcessor:
    """Validates, renders and tokenizes requests. It is thread-safe, and refuses with RequestError."""

    def __init__(
        self,
        config: EngineConfig,
        chat_template: str | None = None,
        tool_call_parser: str = "auto",
        served_names: Sequence[str] = (),
    ) -> None:
        self.models = ServedModels(config, served_names)
        resolved = prepare_tokenizer(config)
        vision = config.vision
        self._formats = load_chat_formats(
            resolved, chat_template, tool_call_parser, vision.placeholder if vision else ""
        )
        self.notes = start_notes(self._formats, config)
        self.tokenizer = Tokenizer(resolved.json)
        self.pairs = pair_encoder(config, resolved, self.tokenizer) if config.task == "rerank" else None
        self._infill = detect_infill_format(self.tokenizer, config.vocab_size)
        self._images = ImageProcessor(vision, self.tokenizer) if vision else None
        self.config = config
        self._max_converted = max(config.max_model_len, limits.MAX_CONVERTED_TOKENS)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._formats)

    def images(self, prompt: Prompt) -> list[ChatImage]:
        """Return the images that the model would be shown. The caller fetches those at URLs into the chat's `files`."""
        return self._read(prompt)[1] if self.config.vision and isinstance(prompt, Chat) else []

    def prepare(self, request: Request, cache_tenant: str = "") -> ProcessedRequest:
        """Validate and tokenize a request. Its grammar is within the size limits, but has not been compiled."""
        config = self.config
        if not config.gives_logits:
            raise wrong_task(self.models.names[0], config, "generate")
        adapter = self.models.adapter_id(request.model)
        n = params.sample_count(request.params, config)
        params.check_priority_and_salt(request)
        stops = params.stop_strings(request.params, config)
        constraint = requested_constraint(request.params.structured_outputs)
        thinking_budget = params.thinking_budget(request.params, config)

        tools = reasoning = None
        images: Sequence[CheckedImage] = ()
        if request.suffix:
            token_ids, end_ids = self._infill_ids(request)
            config = replace(config, eos_token_ids=(*config.eos_token_ids, *end_ids))
        elif isinstance(request.prompt, Chat):
            owner = cache_tenant, request.cache_salt
            rendered = self._render(request.prompt, owner, config.max_model_len)
            text, chat_format, offered, continued, images, cuts = rendered
            with counting_images([image.layout for image in images]):
                token_ids = self._runnable_ids(text, bool(request.add_special_tokens), "messages", cuts)
            tools = plan_tools(request.prompt, offered, chat_format.tool_format, bool(constraint))
            opening = tools.openings.in_reasoning if tools else ""
            reasoning = expected_reasoning(chat_format.reasoning_format, text, continued, bool(constraint), opening)
        else:
            token_ids = self._runnable_ids(request.prompt, request.add_special_tokens is not False, "prompt")

        rules = AnswerRules(constraint, tools, reasoning, thinking_budget)
        grammar = rules.grammar(self.tokenizer)
        fitted = params.with_fitted_max_tokens(request, config, len(token_ids))
        with counting_images([image.layout for image in images]):
            sampling = params.resolve_sampling(fitted, config, len(token_ids), grammar, structured=not rules.is_free)
        engine_request = EngineRequest(
            "",
            token_ids,
            sampling,
            n,
            request.cache_salt,
            request.priority,
            adapter=adapter,
            prediction_token_ids=prediction_token_ids(request.prediction, self.tokenizer, config),
            images=self._images.locate(token_ids, images) if self._images else (),
        )

        # Special tokens add no text, but for those that a parser or a stop string must see.
        hidden_ids = self.tokenizer.special_ids if request.params.skip_special_tokens else frozenset()
        if markers := rules.markers:
            hidden_ids = hidden_ids.difference(map(self.tokenizer.token_id, markers))
        stop_ids = hidden_ids.intersection(each for stop in stops for each in self.tokenizer.encode(stop, False))
        stop_markers = tuple(map(self.tokenizer.token_text, sorted(stop_ids)))
        if stop_ids:
            hidden_ids -= stop_ids
        files = {image.digest: image.file for image in images}
        return ProcessedRequest(request, engine_request, stops, hidden_ids, reasoning, tools, stop_markers, files)

    def detokenizer(self, prepared: ProcessedRequest, index: int) -> Detokenizer:
        """Return a detokenizer for one sample, whose deltas will carry `index`."""
        return Detokenizer(self.tokenizer, prepared, index)

    def tokenize(self, prompt: Prompt, add_special_tokens: bool | None = None, cache_tenant: str = "") -> list[int]:
        """Return the ids that a request with this prompt would run, whether or not they fit the model."""
        cuts: Sequence[int] = ()
        if isinstance(prompt, Chat):
            rendered = self._render(prompt, (cache_tenant, ""), self._max_converted)
            prompt, cuts, add_special_tokens = rendered.text, rendered.cuts, bool(add_special_tokens)
        token_ids = self._encode(prompt, add_special_tokens is not False, self._max_converted, "prompt", cuts)
        if token_ids is None:
            message = f"prompt has more tokens than the limit of {self._max_converted:,}; send it in parts"
            raise RequestError("invalid_request", message, "prompt")
        return token_ids

    def detokenize(self, token_ids: Sequence[int]) -> str:
        limits.check_count(len(token_ids), self._max_converted, "ids", "tokens")
        return self.tokenizer.decode(params.checked_token_ids(token_ids, self.config, "tokens"))

    def _runnable_ids(
        self, prompt: str | Sequence[int], add_special_tokens: bool, param: str, cuts: Sequence[int] = ()
    ) -> list[int]:
        """Return a prompt's ids, or refuse it if it is empty or longer than the model's length."""
        limit = self.config.max_model_len
        token_ids = self._encode(prompt, add_special_tokens, limit, param, cuts)
        if token_ids is None:
            size = f"{len(prompt):,} {'characters' if isinstance(prompt, str) else 'tokens'}"
            remedy = "shorten it, or raise --max-model-len if the model allows"
            message = f"prompt has {size} but the limit is {limit:,} tokens; {remedy}"
            raise RequestError("context_length_exceeded", message, param)
        if not token_ids:
            raise RequestError("invalid_request", "the prompt is empty; send at least one token", param)
        return token_ids

    def _infill_ids(self, request: Request) -> tuple[list[int], tuple[int, ...]]:
        """Return the prompt that asks for the text between `prompt` and `suffix`, and the tokens that end it."""
        if isinstance(request.prompt, Chat) or not isinstance(request.suffix, str):
            raise RequestError("invalid_request", "suffix must be a text, and goes only with a plain prompt", "suffix")
        if self._infill is None:
            message = f"suffix is not supported by {self.config.model}, which has no fill-in-the-middle tokens"
            raise RequestError("invalid_request", f"{message}; leave it out", "suffix")
        adds_bos = isinstance(request.prompt, str) and request.add_special_tokens is not False
        start = self.tokenizer.encode("", adds_bos)
        prefix = self._runnable_ids(request.prompt, False, "prompt") if len(request.prompt) else []
        suffix = self._runnable_ids(request.suffix, False, "suffix")
        suffix = without_opening_space(self.tokenizer, request.suffix, suffix)
        return self._runnable_ids(start + self._infill.prompt(prefix, suffix), False, "prompt"), self._infill.end_ids

    def _encode(
        self, prompt: str | Sequence[int], add_special_tokens: bool, limit: int, param: str, cuts: Sequence[int]
    ) -> list[int] | None:
        """Return a prompt's ids, or None if it is seen to be over `limit` before the work is done."""
        if not isinstance(prompt, str):
            return None if len(prompt) > limit else params.checked_token_ids(prompt, self.config, param)
        limits.check_unicode(prompt, param)
        if len(cuts) > limit or self.tokenizer.surely_exceeds(prompt, limit):
            return None
        token_ids = []
        for start, end in pairwise([0, *cuts, len(prompt)]):
            token_ids += self.tokenizer.encode(prompt[start:end], add_special_tokens and start == 0)
        if (highest := max(token_ids, default=0)) >= self.config.vocab_size:
            token = self.tokenizer.token_text(highest)
            raise RequestError("invalid_request", f"the model has no embedding for the token {token!r}", param)
        return token_ids

    def _read(self, chat: Chat) -> tuple[list[Message], list[ChatImage]]:
        """Return a chat's checked messages, and the images that the model is shown."""
        if not self.has_chat_template:
            remedy = "send a plain prompt, or give one with --chat-template"
            raise RequestError("invalid_request", f"{self.config.model} has no chat template; {remedy}", "messages")
        limits.check_count(len(chat.messages), limits.MAX_MESSAGES, "messages", "messages")
        messages = read_messages(chat, takes_images=bool(self.config.vision))
        if not messages:
            raise RequestError("invalid_request", "messages is empty; send at least one", "messages")
        return messages, shown_images(chat, messages, self.config.max_images) if self.config.vision else []

    def _render(self, chat: Chat, owner: Hashable, max_tokens: int) -> _Rendered:
        """Validate a chat and its images, and apply the chat template that suits it."""
        messages, shown = self._read(chat)
        limits.check_count(len(chat.tools), limits.MAX_TOOLS, "tools", "tools")
        tools = convert(chat.tools, list[Tool], "tools")
        if self._images:
            checked = self._images.check(shown, chat.files, owner, max_tokens)
            messages = with_image_marks(messages, shown, list(checked))
        chat_format = self._formats["tool_use" if tools else "default"]
        turns = [template_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
        text = replace_lone_surrogates(chat_format.render(chat, turns, [template_tool(tool) for tool in tools]))
        rendered = _Rendered(text, chat_format, tools, turns[-1]["content"] if chat.continue_final_message else "")
        if not self._images:
            return rendered
        text, cuts, images = self._images.write(text, list(checked.values()))
        return rendered._replace(text=text, cuts=cuts, images=images)
