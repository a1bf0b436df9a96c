"""How each byte-level tokenizer cuts text into words before it merges their bytes. A GGUF file only names the rule.

The rules are those of the original tokenizers, also where llama.cpp's differ, as for Falcon 3.
"""

from dataclasses import dataclass

from tokenizers import Regex, pre_tokenizers


@dataclass(frozen=True)
class PreTokenizer:
    """One rule, with the other settings that its name implies."""

    steps: tuple[str | pre_tokenizers.PreTokenizer, ...]  # A string is a regex, each of whose matches becomes a word.
    nfc: bool = False  # text is first normalised to NFC
    ignore_merges: bool = False  # a word that is in the vocabulary is taken without merging
    adds_bos: bool = False  # unless the file says otherwise

    def build(self) -> pre_tokenizers.PreTokenizer:
        steps = [
            pre_tokenizers.Split(Regex(step), "isolated") if isinstance(step, str) else step for step in self.steps
        ]
        return pre_tokenizers.Sequence(steps)


def _code_points(ranges: str) -> str:
    """Return the character class of some hexadecimal code points and ranges."""
    spans = ("-".join(rf"\x{{{point}}}" for point in span.split("-")) for span in ranges.split())
    return f"[{''.join(spans)}]"


_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
_GPT2_WORDS_AS_BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=True)
_SINGLE_DIGITS = pre_tokenizers.Digits(individual_digits=True)

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = _LEAD + r"\p{L}+"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = "|".join([_CONTRACTION, _WORD, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES])
_QWEN2 = "|".join([_CONTRACTION, _WORD, r"\p{N}", _SYMBOLS + r"[\r\n]*", _SPACES])
_QWEN35 = _QWEN2.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")  # Marks are letters.
_TEKKEN = "|".join([*_CASED_WORDS, r"\p{N}", _SYMBOLS + r"[\r\n/]*", _SPACES])
_TEKKEN_THOUSANDS = _TEKKEN.replace(r"|\p{N}|", r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|")
_O200K_WORDS = [f"{word}{_CONTRACTION}?" for word in _CASED_WORDS]
_O200K = "|".join([*_O200K_WORDS, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*", _SPACES])
_SEED_CODER = "|".join([_CONTRACTION, _WORD, r"\p{N}", _SYMBOLS, _SPACES])
_KIMI_WORDS = [word.replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]") for word in _O200K_WORDS]
_KIMI = "|".join([r"\p{Han}+", *_KIMI_WORDS, r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES])

_DEEPSEEK_CJK = _code_points("800-9FA5 AC00-D7FF") + "+"  # This wide range has the Indic scripts too.
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK)
_CASED_LETTER = _code_points("""
41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386 388-38A 38C 38E-3A1
3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA 1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A
1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57 1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4
1FC6-1FCC 1FD0-1FD3 1FD6-1FDB 1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128
212A-212D 212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3 A640-A66D
A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A FF41-FF5A 10400-1044F 104B0-104D3
104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF 1E900-1E943
""")
_DEEPSEEK_PUNCTUATION = _code_points("21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3000-3002")
_DEEPSEEK_LLM = (r"[\r\n]", rf"\s?{_CASED_LETTER}+", rf"\s?{_DEEPSEEK_PUNCTUATION}+", r"\s+$", _DEEPSEEK_CJK)
_DEEPSEEK_V3_WORDS = (r"[!-/:-@\[-`{-~][A-Za-z]+", r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", r" ?[\p{P}\p{S}]+[\r\n]*")
_DEEPSEEK_V3 = (r"\p{N}{1,3}", _code_points("4E00-9FA5 3040-30FF") + "+", "|".join([*_DEEPSEEK_V3_WORDS, _SPACES]))

_NAMES = {  # the values of tokenizer.ggml.pre
    "gpt-2 granite-docling mellum a.x-4.0 trillion": PreTokenizer((_GPT2_WORDS_AS_BYTES,)),
    "olmo": PreTokenizer((_GPT2_WORDS_AS_BYTES,), nfc=True),
    "smollm starcoder refact": PreTokenizer((_SINGLE_DIGITS, _GPT2_WORDS_AS_BYTES)),
    "falcon3": PreTokenizer((pre_tokenizers.Punctuation("contiguous"), _GPT2_WORDS_AS_BYTES, _SINGLE_DIGITS)),
    "llama-bpe llama3 llama-v3 lfm2": PreTokenizer((_LLAMA3, _BYTES), ignore_merges=True, adds_bos=True),
    "glm4 chatglm-bpe": PreTokenizer((_LLAMA3, _BYTES), ignore_merges=True),
    "smaug-bpe dbrx": PreTokenizer((_LLAMA3, _BYTES)),
    "minicpm5": PreTokenizer((r"\p{N}{1,3}", _LLAMA3, _BYTES), ignore_merges=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_QWEN2, _BYTES), nfc=True),
    "qwen35": PreTokenizer((_QWEN35, _BYTES), nfc=True),
    "seed-coder": PreTokenizer((_SEED_CODER, _BYTES), nfc=True),
    # The tokenizer.json that gave `pixtral` its name has Llama 3's pattern by mistake. Mistral's own is Tekken.
    "tekken pixtral": PreTokenizer((_TEKKEN, _BYTES), ignore_merges=True, adds_bos=True),
    "tekken-num3": PreTokenizer((_TEKKEN_THOUSANDS, _BYTES), ignore_merges=True, adds_bos=True),
    "gpt-4o": PreTokenizer((_O200K, _BYTES), ignore_merges=True),
    "minimax-m2": PreTokenizer((_O200K, _BYTES), nfc=True),
    "kimi-k2": PreTokenizer((_KIMI, _BYTES), ignore_merges=True),
    "deepseek-coder": PreTokenizer((*_DEEPSEEK_CODER, _SINGLE_DIGITS, _BYTES), adds_bos=True),
    "deepseek-llm": PreTokenizer((*_DEEPSEEK_LLM, _SINGLE_DIGITS, _BYTES), adds_bos=True),
    "deepseek-v3 joyai-llm": PreTokenizer((*_DEEPSEEK_V3, _BYTES)),
}
PRE_TOKENIZERS = {name: rule for names, rule in _NAMES.items() for name in names.split()}


def find_pre_tokenizer(name: str, architecture: str) -> PreTokenizer:
    """Return the rule of a file that has one of the known names."""
    # The converter names a rule by the tokens of one text, in which Granite 3 does not differ from Refact.
    is_granite_3 = name == "refact" and architecture.startswith("granite")
    return PRE_TOKENIZERS["gpt-2" if is_granite_3 else name]
