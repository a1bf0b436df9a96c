"""Under `auto` the grammar takes whatever a template would write, and the parser gives back what was meant."""

import json
import random
from functools import cache

import pytest

from llm_engine.text.grammar.matcher import GrammarCompiler, GrammarMatcher
from llm_engine.text.request import Chat, Request
from tests.llm_engine.text.families import (
    ASK,
    DISTINCT,
    DSML,
    MARKERS,
    SYNTAX,
    chat_template,
    prepared,
    processor,
    trained_config,
    written,
)
from tests.support.text_models import read_tokens

TEXT = {"type": "string"}
EDIT = {"type": "object", "properties": {"old": TEXT, "new": TEXT, "all": {"type": "boolean"}}, "required": ["old"]}
PARAMETERS = {
    "read": {"properties": {"path": TEXT, "offset": {"type": "integer"}, "limit": {"type": "integer"}}},
    "read_all": {"properties": {}},
    "write": {"properties": {"path": TEXT, "content": TEXT | {"maxLength": 4000}}, "required": ["path", "content"]},
    "edit": {
        "properties": {"edits": {"type": "array", "items": {"$ref": "#/$defs/Edit"}}, "mode": {"enum": ["dry", "wet"]}},
        "required": ["edits"],
        "$defs": {"Edit": EDIT},
    },
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in PARAMETERS.items()]
REQUEST = Request(Chat(ASK, TOOLS))
EXAMPLE = {"name": "write", "arguments": {"path": "a", "content": "b"}}
TAGS = ["<function=read>", "</function>", "<parameter=path>", "</parameter>", "\n</parameter>\n", "to=functions."]
VALUE_TAGS = {
    "qwen3_coder": ("<parameter=path>", "</parameter>"),
    "glm45": ("<arg_value>", "</arg_value>"),
    "gemma4": ('<|"|>', '<|"|>'),
    "minicpm5": ('<param name="path">', "</param>"),
    "minimax_m2": ('<parameter name="path">', "</parameter>"),
    "deepseek_v32": (f'<{DSML}parameter name="path" string="true">', f"</{DSML}parameter>"),
    "deepseek_v4": (f'<{DSML}parameter name="path" string="true">', f"</{DSML}parameter>"),
    "deepseek_v41": (f'<{DSML} parameter name="path" string="true">', f"</{DSML} parameter>"),
}
PIECES = ["word", " ", "\n", "é😀", '"', "'", "\\", "\\d", "{", "}", "[", "]", ",", ":", "`", "```", "<|im_start|>"]


class Writer:
    """A trained tokenizer, whose tokens span the formats' delimiters, with the markers as special tokens or as text."""

    def __init__(self, folder, has_marker_tokens):
        self.config = trained_config(folder, MARKERS if has_marker_tokens else [])
        self.compiler = GrammarCompiler(self.config)
        self.text = cache(lambda family: processor(self.config, chat_template(family)))

    def tokens(self, family, output):
        return [*self.text(family).tokenizer.encode(output, False), self.config.eos_token_ids[0]]

    def barred(self, family, output, request=REQUEST):
        """The text up to the first token that its mask bars, or None."""
        text, token_ids = self.text(family), self.tokens(family, output)
        matcher = GrammarMatcher(self.compiler, prepared(text, request).engine_request.sampling.grammar)
        assert not matcher.is_fallback
        for place, token_id in enumerate(token_ids):
            if not matcher.next_mask(0, token_ids[:place][-1:])[token_id // 8] >> token_id % 8 & 1:
                return text.tokenizer.decode(token_ids[: place + 1])
        return None

    def read(self, family, output, request=REQUEST):
        text = self.text(family)
        choice, _ = read_tokens(text, prepared(text, request), self.tokens(family, output))
        assert not choice.call_is_cut
        return choice.text, [{"name": call.name, "arguments": json.loads(call.arguments)} for call in choice.tool_calls]


@pytest.fixture(scope="module", params=[True, False], ids=["tokens", "spelled"])
def writer(request, tmp_path_factory):
    return Writer(tmp_path_factory.mktemp("writer"), request.param)


def some_pieces(chance, family):
    """What the values of one answer are made of. Its own markers and whole calls are among them."""
    call = written(family, [EXAMPLE])
    markers = [*chance.sample(MARKERS, 6), *(marker for marker in [*MARKERS, *TAGS] if marker.strip() in call)]
    pieces = [*PIECES, call, call, *(f"a{marker}b" for marker in markers)]
    if family not in VALUE_TAGS:
        return pieces
    # Without escapes, a tag that is left open and the end of a value that comes later would make a whole value.
    opener, closer = VALUE_TAGS[family]
    if chance.random() < 0.5:
        return [piece for piece in pieces if piece == call or opener not in piece]
    return [piece for piece in pieces if closer not in piece] + [f"a{opener}b"]


def some_object(chance, values, required):
    keys = [key for key in values if key in required or chance.random() < 0.7]
    return {key: values[key] for key in chance.sample(keys, len(keys))}


def some_call(chance, pieces):
    text = {key: "".join(chance.choices(pieces, k=chance.randrange(6))) for key in ("path", "content", "old", "new")}
    edits = [some_object(chance, {"old": text["old"], "new": text["new"], "all": True}, ["old"]) for _ in range(2)]
    values = text | {"offset": -3, "limit": 40, "mode": "wet", "edits": edits[: chance.randrange(3)]}
    name, schema = chance.choice(list(PARAMETERS.items()))
    values = {key: values[key] for key in schema["properties"]}
    return {"name": name, "arguments": some_object(chance, values, schema.get("required", []))}


def some_prose(chance, family):
    call = written(family, [EXAMPLE])
    own = [marker for marker in [*MARKERS, *TAGS] if marker in call and "\n" not in marker]
    if family == "openai":
        call = f"<|end|><|start|>assistant{call}"
    sentences = [f"It opens with {marker} and then a name." for marker in own]
    sentences += [f"See `{marker}`." for marker in own]
    fence = "````" if "```" in call else "```"
    sentences += [f"So:\n{fence}xml\n{call}\n{fence}", f"So:\n````\n```\n{call}\n```\n````", f"So:\n~~~\n{call}\n~~~"]
    sentences += [f"Write ``{call.splitlines()[0]}``.", "A stray ` ends with its line.\nYes.", "1 < 2, [1] and {a}."]
    return "\n".join(chance.choices(sentences, k=chance.randrange(4)))


def some_answer(chance, family):
    """What a model writes, and the text and the calls that it means by that."""
    count = chance.randrange(2 if family == "openai" else 3)
    pieces = some_pieces(chance, family)
    prose, calls = some_prose(chance, family), [some_call(chance, pieces) for _ in range(count)]
    if not calls:
        return "<|channel|>final<|message|>" * (family == "openai") + prose, prose, []
    if family == "openai":
        preamble = prose and f"<|channel|>commentary<|message|>{prose}<|end|><|start|>assistant"
        return preamble + written(family, calls), prose, calls
    if family in ("llama3_json", "pythonic"):  # Their templates write no opener, and so no text before the calls.
        return written(family, calls), "", calls
    return prose + chance.choice(["", "\n\n"]) * bool(prose) + written(family, calls), prose, calls


@pytest.mark.parametrize("family", SYNTAX)
def test_the_grammar_takes_each_answer_and_the_parser_gives_back_what_was_meant(writer, family):
    chance = random.Random(family)
    for _ in range(15):
        output, prose, calls = some_answer(chance, family)
        assert writer.barred(family, output) is None, output
        assert writer.read(family, output) == (prose, calls), output


@pytest.mark.parametrize("family", DISTINCT)
def test_at_every_token_limit_no_markup_is_text_and_only_a_whole_call_passes_for_whole(writer, family):
    chance, text = random.Random(family), writer.text(family)
    request = prepared(text, REQUEST)
    for _ in range(4):
        output, prose, calls = some_answer(chance, family)
        token_ids = writer.tokens(family, output)[:-1]
        for limit in range(1, len(token_ids) + 1):
            choice, _ = read_tokens(text, request, token_ids[:limit])
            assert choice.finish_reason == "length"
            assert prose.startswith(choice.text.rstrip()), (output, limit)
            assert [call.name for call in choice.tool_calls] == [call["name"] for call in calls][
                : len(choice.tool_calls)
            ]
            whole = choice.tool_calls[: -1 if choice.call_is_cut else None]
            assert [json.loads(call.arguments) for call in whole] == [call["arguments"] for call in calls][: len(whole)]


@pytest.mark.parametrize("family", SYNTAX)
def test_an_argument_comes_once_and_a_required_one_is_not_left_out(writer, family):
    twice = written(family, [{"name": "read", "arguments": {"limit": 1, "offset": 2}}]).replace("offset", "limit")
    assert writer.barred(family, twice).count("limit") == 2
    assert writer.barred(family, written(family, [{"name": "write", "arguments": {"path": "a"}}]))


@pytest.mark.parametrize("family", DISTINCT)
def test_the_tools_of_several_mcp_servers_are_each_held_to_their_parameters(writer, family):
    tools = [
        {"type": "function", "function": {"name": f"server__tool_{place}", "parameters": {"properties": {key: TEXT}}}}
        for place in range(188)
        for key in [f"key_{place}"]
    ]
    request = Request(Chat(ASK, tools))
    call = {"name": "server__tool_187", "arguments": {"key_187": "x"}}
    assert writer.barred(family, written(family, [call]), request) is None
    assert writer.read(family, written(family, [call]), request) == ("", [call])
    assert writer.barred(family, written(family, [call | {"name": "server__tool_18"}]), request)


@pytest.mark.parametrize(
    ("family", "output", "arguments"),
    [
        (
            "hermes",
            '<tool_call>\n{\n  "name": "read",\n  "arguments": {\n    "limit": 1\n  }\n}\n</tool_call>',
            {"limit": 1},
        ),
        (
            "hermes",
            '<tool_call>{"name": "read", "arguments": {"path": "\\u00e9\\ud83d\\ude00\\/"}}</tool_call>',
            {"path": "é😀/"},
        ),
        ("hermes", '<tool_call>{"arguments": {"limit": 1}, "name": "read"}</tool_call>', {"limit": 1}),
        ("mistral", '[TOOL_CALLS] [{"name": "read", "arguments": {}, "id": "a1b2c3d4e"}]', {}),
        ("glm45", "<tool_call>read<arg_key>path</arg_key><arg_value>\na\n</arg_value></tool_call>", {"path": "\na\n"}),
        ("glm45", "<tool_call>read</tool_call>", {}),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|> <|tool_call_begin|> functions.read:12 <|tool_call_argument_begin|> {} "
            "<|tool_call_end|> <|tool_calls_section_end|>",
            {},
        ),
        ("pythonic", "[read(path='a\\d\nb')]", {"path": "a\\d\nb"}),
        ("pythonic", "[edit(edits=[{'all': False, 'old': 'a'}])]", {"edits": [{"all": False, "old": "a"}]}),
        (
            "qwen3_coder",
            "<tool_call>\n<function=read>\n<parameter=path>a</parameter>\n</function></tool_call>",
            {"path": "a"},
        ),
    ],
)
def test_the_other_ways_in_which_models_write_a_call(writer, family, output, arguments):
    assert writer.barred(family, output) is None
    assert [call["arguments"] for call in writer.read(family, output)[1]] == [arguments]


@pytest.mark.parametrize("family", ["qwen3_coder", "glm45"])
def test_a_call_without_escapes_goes_on_for_a_required_argument_and_leaves_out_an_unknown_one(writer, family):
    path, content = (written(family, [{"name": "write", "arguments": {key: "a"}}]) for key in ("path", "content"))
    continued = path + content[content.index("\n", content.index("write")) :]
    extra = written(family, [{"name": "write", "arguments": {"path": "a", "content": "a", "why": "b"}}])
    for output in (continued, extra):
        assert writer.barred(family, output) is None
        assert writer.read(family, output) == ("", [{"name": "write", "arguments": {"path": "a", "content": "a"}}])


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "mistral_args", "openai"])
@pytest.mark.parametrize(
    "prose",
    [
        "> ```\n> ls\n> ```",
        "    a[b]\n    ~~~^^^",
        "```markdown\n```bash\nls\n```\n```",
        "```\nls```",
        "It ends with ```",
        "A ` is",
    ],
)
def test_code_that_seems_open_does_not_hide_the_calls_that_end_the_answer(writer, family, prose):
    before = f"<|channel|>commentary<|message|>{prose}<|end|><|start|>assistant" if family == "openai" else prose
    output = before + "\n" * ("is" not in prose and family != "openai") + written(family, [EXAMPLE])
    assert writer.barred(family, output) is None
    text, calls = writer.read(family, output)
    # Within code, the header of gpt-oss's next message has passed for text by the time that the call is known.
    assert (text.partition("<|end|>")[0], calls) == (prose, [EXAMPLE])


@pytest.mark.parametrize(
    "rest",
    [
        "\n  <parameter=limit>\n1\n</parameter>\n</function>\n</tool_call>",
        "<parameter=limit>1</parameter></function></tool_call>",
        "\n<parameter=limit>\n1\n</parameter>\n\n\n</function>\n</tool_call>",
    ],
)
def test_the_white_space_between_tags_is_no_part_of_a_value(writer, rest):
    output = f"<tool_call>\n<function=read>\n<parameter=path>\na\n</parameter>{rest}"
    assert writer.barred("qwen3_coder", output) is None
    assert writer.read("qwen3_coder", output) == ("", [{"name": "read", "arguments": {"path": "a", "limit": 1}}])


@pytest.mark.parametrize("family", ["minimax_m2", "deepseek_v32"])
def test_a_call_in_a_section_goes_on_for_a_required_argument_before_the_next_call(writer, family):
    lines = written(family, [EXAMPLE, EXAMPLE]).splitlines()
    section, invoke, path, content, end = lines[:5]
    output = "\n".join([section, invoke, path, end, content, end, *lines[5:]])
    assert writer.barred(family, output) is None
    assert writer.read(family, output) == ("", [EXAMPLE, EXAMPLE])


def test_a_closer_straight_after_a_value_ends_the_call_unless_the_value_goes_on(writer):
    begun, early = "<tool_call>\n<function=read>\n<parameter=path>\n", "\n</parameter>\n</tool_call>"
    for rest, path in {f"a{early}": "a", f"a{early}\n</parameter>\n</function>\n</tool_call>": f"a{early}"}.items():
        assert writer.barred("qwen3_coder", begun + rest) is None
        assert writer.read("qwen3_coder", begun + rest) == ("", [{"name": "read", "arguments": {"path": path}}])


@pytest.mark.parametrize("family", ["hermes", "qwen3_coder", "gemma4", "pythonic"])
@pytest.mark.parametrize(
    ("parameters", "value", "wrong"),
    [
        ({"properties": {"a": TEXT}, "required": ["a"], "allOf": [{"title": "T"}]}, "1.10", None),
        ({"allOf": [{"properties": {"b": TEXT}}, {"properties": {"a": TEXT}, "required": ["a"]}]}, "123", None),
        ({"properties": {"b/": {"anyOf": [TEXT]}, "a": {"$ref": "#/properties/b~1/anyOf/0"}}}, "true", None),
        ({"properties": {"a": TEXT | {"anyOf": [{"minLength": 1}]}}}, "7", None),
        ({"properties": {"a": {"type": "STRING"}}}, "hello", None),
        ({"properties": {"a": {"type": "object"}}}, {"Content-Type": "v"}, 1),
        ({"properties": {"a": {"type": "number", "minimum": 0, "maximum": 1}}}, 1e-05, 2),
        ({"properties": {"a": {"type": "integer", "nullable": True}}}, None, True),
        ({"properties": {"a": {"enum": [1.0, 2.5]}}}, 1, 3),
    ],
)
def test_a_value_keeps_its_type_under_each_way_of_writing_a_schema(writer, family, parameters, value, wrong):
    request = Request(Chat(ASK, [{"type": "function", "function": {"name": "f", "parameters": parameters}}]))
    call = {"name": "f", "arguments": {"a": value}}
    assert writer.barred(family, written(family, [call]), request) is None
    assert writer.read(family, written(family, [call]), request) == ("", [call])
    if wrong is not None:
        assert writer.barred(family, written(family, [call | {"arguments": {"a": wrong}}]), request)
