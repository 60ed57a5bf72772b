import re

import pytest

import real_logits
from helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page):
    text, names = page.read_text(), {}
    if "from_pretrained" in text:
        real_logits.models()  # skips where they cannot be downloaded
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    links = re.findall(r"\]\(([\w/.]+\.(?:md|svg))", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
