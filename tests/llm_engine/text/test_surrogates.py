import json
from itertools import product

import msgspec

from llm_engine.text.surrogates import replace_lone_escapes, replace_lone_surrogates


def test_only_half_a_pair_is_replaced_whatever_stands_beside_it():
    for pieces in product((r"\ud83d", r"\uDBFF", r"\uDE00", r"\\", "ud83d", r"\ud7ff", "é"), repeat=4):
        literal = f'"{"".join(pieces)}"'
        lenient = json.loads(literal)
        expected = "".join("\ufffd" if 0xD800 <= ord(char) <= 0xDFFF else char for char in lenient)
        assert msgspec.json.decode(replace_lone_escapes(literal.encode())) == expected
        assert replace_lone_surrogates(lenient) == expected
