"""A front checks each grammar before its request is submitted, and each finished answer before its client gets it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from llm_engine.frontend.detokenizer import ProcessedRequest
from llm_engine.frontend.grammar.checker import GrammarChecker
from llm_engine.frontend.result import Finished

Run = Callable[[Callable[[], Any]], Awaitable[Any]]


class GrammarChecks:
    """A check that proves slow moves from the threads of `quickly` to those of `slowly`, to hold up no ordinary one."""

    def __init__(self, checker: GrammarChecker, quickly: Run, slowly: Run) -> None:
        self._checker, self._quickly, self._slowly = checker, quickly, slowly

    async def checked(self, prompt: ProcessedRequest, tenant: str) -> ProcessedRequest:
        """Return a request with a grammar that can be enforced, or refuse it."""
        if not (grammar := prompt.engine_request.sampling.grammar):
            return prompt
        return prompt.with_grammar(
            self._checker.recall(grammar, tenant)
            or await self._quickly(partial(self._checker.check_quickly, grammar, tenant))
            or await self._slowly(partial(self._checker.check, grammar, tenant))
        )

    async def validate(self, prompt: ProcessedRequest, finished: Finished) -> None:
        """Raise RequestError unless an answer or a call fits its whole schema."""
        grammar = prompt.engine_request.sampling.grammar
        assert grammar
        if not await self._quickly(partial(self._checker.validate_quickly, grammar, finished)):
            await self._slowly(partial(self._checker.validate, grammar, finished))
