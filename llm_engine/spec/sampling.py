"""How the engine samples tokens and when a sequence ends, and the tokens that it gives."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from llm_engine.spec.errors import RequestError

FinishReason = Literal["stop", "length"]


class Token(NamedTuple):
    """One token. Its logprobs are the model's own, before temperature, penalties or a grammar."""

    id: int
    logprob: float | None = None  # None unless asked for
    top: tuple[tuple[int, float], ...] = ()  # (id, logprob) of the likeliest tokens, best first


class Output(NamedTuple):
    """An output is one step of one sample, as the engine reports it."""

    sample: int
    token: Token | None  # None only when max_tokens is 0
    finish_reason: FinishReason | None  # set on a sample's last output


@dataclass(eq=False, slots=True)
class TokenMask:
    """A mask says which tokens a grammar allows next. It is filled in while the step that needs it runs."""

    value: bytes | RequestError | None = None  # This has a bit for each token, lowest first, or is None until ready.
    missed: bool = False  # A step has ended without it, so its sequence sits out until it is ready.
    awaited: bool = False  # A step waits a moment for it, to have the forced tokens as a draft.
    forced: tuple[int, ...] = ()  # If it allows just one token: that one, and those that must follow it.


@dataclass(frozen=True)
class TokenRules:
    """A checkpoint's generation config sets these rules for every request. They count the prompt and the output."""

    barred: tuple[tuple[int, ...], ...] = ()  # The last token of such a run of ids is never drawn after the others.
    biases: tuple[tuple[tuple[int, ...], float], ...] = ()  # Likewise, the last token's score gets the bias.
    avoided_first: tuple[int, ...] = ()  # An output does not begin with these.
    no_repeat_ngram_size: int = 0  # No run of this many tokens comes twice. 0 sets no limit.


@dataclass(frozen=True)
class Sampling:
    """A request's sampling parameters as the engine takes them: valid, and with every default filled in.

    The frontend fills each field from the field of the same name in `SamplingParams`.
    """

    max_tokens: int
    seed: int = 0  # from 0 to 2**64 - 1
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt and the output
    presence_penalty: float = 0.0  # counts the output
    frequency_penalty: float = 0.0  # counts the output
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()  # holds the model's end tokens, unless the request ignores them
    logprobs: int | None = None  # how many alternatives to give beside each token's own logprob
    prompt_logprobs: int | None = None
    grammar: str | None = None  # in llguidance's format
    token_rules: TokenRules | None = None  # the checkpoint's

    def finish_reason(self, token_id: int, generated: int) -> FinishReason | None:
        """Return why the sequence ends with `token_id`, the last of `generated` output tokens, or None."""
        if token_id in self.stop_token_ids:
            return "stop"
        return "length" if generated >= self.max_tokens else None

    def first_outputs(self, tokens: list[Token], n: int) -> list[Output]:
        """Return the first output of each of `n` samples, given the tokens that a prefill drew."""
        if not self.max_tokens:
            return [Output(sample, None, "length") for sample in range(n)]
        return [Output(sample, token, self.finish_reason(token.id, 1)) for sample, token in enumerate(tokens)]
