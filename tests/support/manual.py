"""The manual's pages, and the commands in their shell examples."""

import re
import shlex
from unittest import mock

from helpers import ROOT
from specdec_jit import _cli
from specdec_jit._bench import command

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def commands(start=""):
    """The words of each command that starts so."""
    blocks = re.findall(r"```sh\n(.*?)```", "".join(page.read_text() for page in PAGES), re.DOTALL)
    lines = [line for line in "".join(blocks).splitlines() if line.startswith(start)]
    assert lines, f"no example starts with {start}"
    return [*map(list, dict.fromkeys(tuple(shlex.split(line, comments=True)) for line in lines))]


def benches(engine, folder):
    """The parsed arguments of each example of `bench`, which is run in this folder."""
    (folder / "chats.jsonl").write_text('"A prompt"')
    with mock.patch.object(command, "run") as run:
        for arguments in arguments_of(f"bench {engine}"):
            _cli.main([word.replace("chats", f"{folder}/chats") for word in arguments])
    return [call.args[0] for call in run.call_args_list]


def arguments_of(name):
    """What the examples pass to `python -m specdec_jit` for one of its commands."""
    return [words[3:] for words in commands(f"python -m specdec_jit {name}")]
