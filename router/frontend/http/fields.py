"""What becomes of a request field that its route does not have: it is refused, or ignored and logged."""

import logging
from collections.abc import Mapping
from typing import Any

import msgspec

from llm_engine.spec.errors import RequestError

log = logging.getLogger(__name__)

MAX_LOGGED_FIELDS = 256
_STRUCTURED = "guided_json guided_regex guided_choice guided_grammar structural_tag grammar json_schema regex ebnf"
_OTHER = """
    allowed_token_ids bad_words logits_processors truncate_prompt_tokens prompt_embeds lora_path lora_request
    chat_template documents repeat_penalty typical_p tfs_z top_a mirostat mirostat_mode dry_multiplier xtc_probability
    length_penalty no_repeat_ngram_size num_beams max_new_tokens n_predict num_predict
    audio web_search_options moderation background conversation prompt container mcp_servers thread
    n best_of echo suffix logprobs top_logprobs prompt_logprobs return_token_ids messages input instructions system
    tools functions response_format max_completion_tokens max_output_tokens stop_sequences previous_response_id
"""
# These would change the answer. They belong to other servers, to hosted services, or to another of our routes.
REMEDIES = dict.fromkeys(_OTHER.split(), "leave it out") | dict.fromkeys(_STRUCTURED.split(), "use structured_outputs")
REMEDIES["prompt"] = "send it as messages or input, or use /v1/completions"
# These change nothing at 1. All others change nothing when they are zero, false or empty.
NEUTRAL_AT_ONE = ("n", "best_of", "num_beams", "length_penalty", "repeat_penalty", "typical_p", "tfs_z")
_logged: set[str] = set()


def check_unknown_fields(fields: Mapping[str, msgspec.Raw]) -> None:
    """Refuse a field that is known to change the answer, and log each other name once."""
    for name, raw in fields.items():
        if name in REMEDIES:
            if not _is_neutral(name, msgspec.json.decode(raw)):
                message = f"{name}: this parameter is not supported on this route; {REMEDIES[name]}"
                raise RequestError("invalid_request", message, name)
        elif len(_logged) < MAX_LOGGED_FIELDS and (shown := name[:64]) not in _logged:
            _logged.add(shown)
            log.warning("ignoring the unknown request field %r, here and from now on", shown)


def _is_neutral(name: str, value: Any) -> bool:
    if name in NEUTRAL_AT_ONE:
        return value == 1
    # An empty object turns a feature on with its defaults, as in `web_search_options`.
    return not value and value != {}
