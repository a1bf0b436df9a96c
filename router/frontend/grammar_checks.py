"""A frontend checks each grammar before its request is submitted, and each finished answer before it is sent."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from llm_engine.text.detokenizer import ProcessedRequest
from llm_engine.text.grammar.checker import GrammarChecker
from llm_engine.text.result import Finished
from router.settings import DispatchSettings

Run = Callable[[Callable[[], Any]], Awaitable[Any]]


class GrammarChecks:
    """A check that proves slow moves from the threads of `quickly` to those of `slowly`, to hold up no ordinary one."""

    def __init__(self, checker: GrammarChecker, quickly: Run, slowly: Run, settings: DispatchSettings) -> None:
        self._checker, self._quickly, self._slowly = checker, quickly, slowly
        self._settings = settings

    async def checked(self, prompt: ProcessedRequest, tenant: str) -> ProcessedRequest:
        """Return a request with a grammar that can be enforced, or refuse it."""
        if not (grammar := prompt.engine_request.sampling.grammar):
            return prompt
        quick, slow = (partial(check, grammar, tenant) for check in (self._checker.check_quickly, self._checker.check))
        return prompt.with_grammar(self._checker.recall(grammar, tenant) or await self._verdict(prompt, quick, slow))

    async def validate(self, prompt: ProcessedRequest, finished: Finished) -> None:
        """Raise RequestError unless an answer or a call fits its whole schema."""
        grammar = prompt.engine_request.sampling.grammar
        assert grammar
        quick = partial(self._checker.validate_quickly, grammar, finished)
        await self._verdict(prompt, quick, partial(self._checker.validate, grammar, finished))

    async def _verdict(self, prompt: ProcessedRequest, quick: Callable[[], Any], slow: Callable[[], Any]) -> Any:
        """Return the result of the quick check or, if that has none, of the slow one. Neither waits for ever."""
        try:
            async with asyncio.timeout(self._settings.timeout_s(prompt.engine_request)):
                return await self._quickly(quick) or await self._slowly(slow)
        except TimeoutError:
            raise self._settings.deadline_error(prompt.engine_request) from None
