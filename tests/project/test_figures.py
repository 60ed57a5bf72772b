"""The manual's tables are those of the stored run."""

import json
import re
import shutil

import pytest

import benchmark
import manual
import publish
from figures.engine_tables import BENCHES
from figures.table import filled
from helpers import ROOT


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """`publish` works on a copy of the manual. This returns a function that runs it."""
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "README.md", tmp_path)
    monkeypatch.setattr(publish, "PAGES", [tmp_path / p.relative_to(ROOT) for p in publish.PAGES])
    monkeypatch.setattr(publish, "RUN", tmp_path / "docs/run")
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(*files):
        monkeypatch.setattr("sys.argv", ["publish.py", *files])
        publish.main()

    return run


def test_the_pages_show_every_table_of_the_stored_run():
    tables, pages = publish.tables(publish.stored()), [page.read_text() for page in manual.PAGES]
    assert [filled(page, tables) for page in pages] == pages and all(tables.values())
    assert set(re.findall("<!-- table: (.*) -->", "".join(pages))) == tables.keys()


def test_the_stored_run_has_every_case_of_the_benchmark():
    names = {name for group in benchmark.GROUPS for name, _ in group.cases()}
    assert publish.stored()["kernels"]["cases"].keys() == names


def test_a_new_file_changes_its_own_figures_alone(copy, tmp_path):
    run = publish.stored()["kernels"]
    run["cases"]["chain greedy B=1"]["us"]["ours"] = 777.71234567
    (tmp_path / "kernels.json").write_text(json.dumps(run))
    before = "".join(page.read_text() for page in publish.PAGES).splitlines()
    (words,) = manual.commands("python scripts/publish.py")
    copy(*words[2:])
    after = "".join(page.read_text() for page in publish.PAGES).splitlines()
    (changed,) = (new for old, new in zip(before, after, strict=True) if old != new)
    assert changed.startswith("| greedy B=1 | 777.7 |")


def test_the_results_of_bench_become_tables(copy, tmp_path):
    def figures(*rates):
        return {"tokens_per_s": rates, "tokens_per_step": [2, 3], "step_ms": [7, 8, 90]}

    variants = {"stock": figures(100, 200), "best": figures(110, 260), "plugin": figures(110, 260)}
    results = json.dumps({f"{name} B=1": variants for name in ("top-k+p", "chat", "greedy")})
    for name in BENCHES:
        (tmp_path / f"{name}.json").write_text(results)
    copy(*(f"{name}.json" for name in BENCHES))
    tables = publish.tables(publish.stored())
    assert {line["vLLM"] for line in tables["headline"]} == {"+20%"}
    assert tables["sglang 8b"][0] == {
        "Case": "top-k+p B=1",
        "Step ms": "8.00 / 8.00 / 8.00",
        "Tokens a step": "2.50 / 2.50 / 2.50",
        "Tokens/s": "150 / 185 / 185",
        "Gain over stock": "+20% ± 10.0",
        "Gain over best": "+0% ± 0.0",
    }


def test_a_file_of_another_name_is_refused(copy, capsys):
    with pytest.raises(SystemExit):
        copy("run.json")
    assert "run.json has to be named one of kernels.json" in capsys.readouterr().err
