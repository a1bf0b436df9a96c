import re

import pytest

from tests.support.doc_examples import ROOT, run_examples

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_examples_run(cluster, tmp_path):
    output = run_examples("README.md", tmp_path, replace={"http://127.0.0.1:8000": cluster.http_url}, env=cluster.env)
    assert "\nscripts/up --disaggregate always " in PAGES[0].read_text()  # as the fixture's cluster is started
    assert re.search(r"Route: prefill-0 -> decode-0; the KV of [1-9]\d* tokens .* and 0 were recomputed", output)
    assert '"object":"chat.completion"' in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
