"""Read a prompt that a user has saved or piped."""

from clusterctl.errors import UsageError

MAX_PROMPT_CHARACTERS = 4 * 2**20


def read_prompt(path: str) -> str:
    """Return the UTF-8 text of a file, or of standard input for "-", with no byte order mark and LF line ends."""
    source = "standard input" if path == "-" else path
    try:
        with open(0 if path == "-" else path, encoding="utf-8-sig", closefd=path != "-") as file:
            text = file.read(MAX_PROMPT_CHARACTERS + 1)
    except OSError as error:
        raise UsageError(f"cannot read {source}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{source} is not UTF-8 text; save it as UTF-8") from error
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise UsageError(f"{source} holds more than {MAX_PROMPT_CHARACTERS:,} characters; shorten it")
    if not text.strip():
        raise UsageError(f"{source} is empty; put the prompt in it")
    return text
