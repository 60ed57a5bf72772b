import functools
import re

import pytest

import real_logits
from helpers import ROOT, run_python
from manual import PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    text, names = page.read_text(), {}
    if "from_pretrained" in text:
        real_logits.models()  # skips where they cannot be downloaded
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), (file, anchor)


def test_commands_name_real_scripts_and_flags():
    text = "".join(page.read_text() for page in PAGES)
    for script, rest in re.findall(r"(scripts/\w+\.(?:py|sh))([^`#\n]*)", text):
        assert (ROOT / script).exists()
        for flag in re.findall(r"--[a-z-]+", rest):
            assert flag in help_of(script.replace("demo.sh", "demo.py")), (script, flag)


@functools.cache
def help_of(script):
    return run_python(ROOT / script, "--help").stdout
