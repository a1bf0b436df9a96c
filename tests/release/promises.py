"""Says which lines of a recorded surface bind: those that its user docs show, until the changelog names a break.

`COMMIT.json`, beside a recording, holds that release's version and the names that its docs do not show.
"""

import json
import re
from pathlib import Path

from tests.release import surface

CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
# The docs give the OpenAPI document, the .proto files and a command's JSON as references, so these parts bind whole.
SHOWN_WHOLE = ("http", "grpc", "router-status", "status-fields", "cache-stats-fields")

_NAME = re.compile(r"[A-Za-z][\w-]*")
_PREDICATE = re.compile(rf"(:| =| is| holds| takes| repeats| reads| may be| needs no key|{surface.DEMANDS})( .*)?$")
_NEVER_SHOWN = re.compile(r"\b__\w+__|\bargument-\d+|_(bucket|count|sum)\b")  # Docs use these without naming them.


def broken(release, part, recorded, current):
    """Returns the lines of `recorded` that the release promised, that `current` lacks, and that no changelog names."""
    facts = json.loads(release.with_suffix(".json").read_text())
    undocumented = set() if part in SHOWN_WHOLE else set(facts["undocumented"])
    announced = announced_breaks(CHANGELOG.read_text(), facts["version"])
    kept_subjects = {subject(part, line) for line in current}
    return [
        line
        for line in surface.lost_lines(recorded, current)
        if not names(part, line) & undocumented
        and not any(covers(name, subject(part, line), kept_subjects) for name in announced)
    ]


def subject(part, line):
    """Returns what a line is about, as a changelog would name it: `bench --tpot-slo`, or `clusterctl.Client.chat`."""
    if part in ("errors", "metrics"):
        return line.split()[0].removesuffix(":")
    return _PREDICATE.sub("", line).removeprefix("a subclass of ").removeprefix("clusterctl ").lstrip(".")


def names(part, line):
    return _names_in(_NEVER_SHOWN.sub("", subject(part, line)))


def undocumented_names(parts, pages):
    """Returns the names in the lines of these parts that no code span or code block of the Markdown pages has."""
    code = " ".join(span for page in pages for span in re.findall(r"```.*?```|`[^`]+`", page, re.DOTALL))
    used = {name for part in parts.keys() - SHOWN_WHOLE for line in parts[part] for name in names(part, line)}
    return sorted(used - _names_in(code))


def announced_breaks(changelog, since_version):
    """Returns each name in backticks in the first column of the "Upgrading" tables of all later versions."""
    found = set()
    for version, notes in re.findall(r"^## (\d+(?:\.\d+)*)(.*?)(?=^## |\Z)", changelog, re.MULTILINE | re.DOTALL):
        upgrading = notes.partition("\n### Upgrading\n")[2].partition("\n#")[0]
        if _numbers(version) > _numbers(since_version):
            for cell in re.findall(r"^\|([^|]*)", upgrading, re.MULTILINE):
                found.update(re.findall(r"`([^`]+)`", cell))
    return found


def covers(name, lost_subject, kept_subjects):
    """A name covers its own lines. It covers those of its parts only if it is gone as a whole, as a module may be."""

    def is_within(other):
        return re.match(rf"{re.escape(name)}($|[ .(\[])", other)

    return name == lost_subject or bool(is_within(lost_subject) and not any(map(is_within, kept_subjects)))


def _names_in(text):
    """A flag, a key of the config file and a keyword differ only in their dashes."""
    return {name.replace("-", "_") for name in _NAME.findall(text)}


def _numbers(version):
    return tuple(map(int, version.split(".")))
