"""Runs the examples of a Markdown page, so that the docs cannot drift from the product."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_INTERPRETERS = {"python": [sys.executable, "-c"], "sh": ["bash", "-euo", "pipefail", "-c"]}
_INTERPRETERS["bash"] = _INTERPRETERS["sh"]


def examples(page):
    """The (language, code) of each `python`, `sh` and `bash` block that is not under `<!-- not run: WHY -->`."""
    blocks = _BLOCK.findall((ROOT / page).read_text())
    return [(language, code) for skipped, language, code in blocks if language in _INTERPRETERS and not skipped]


def run_examples(page, folder, replace=None, env=None):
    """Runs the page's examples in `folder` and returns their output. The first that fails, fails the test.

    The shell blocks run in order as one script, and then the Python blocks as one program, so that a block may use
    what an earlier one made. `replace` maps text in the examples, such as the default address, to the test's own.
    """
    programs = {}
    for language, code in examples(page):
        for old, new in (replace or {}).items():
            code = code.replace(old, new)
        programs.setdefault("python" if language == "python" else "sh", []).append(code)
    assert programs, f"{page} has no examples"

    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "no_proxy": "127.0.0.1,localhost"} | (env or {})
    output = ""
    for language in sorted(programs, reverse=True):
        command = [*_INTERPRETERS[language], "\n".join(programs[language])]
        done = subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, f"a {language} example of {page} failed:\n{done.stdout}\n{done.stderr}"
        output += done.stdout
    return output
