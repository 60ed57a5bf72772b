"""Finding compilers, and what is said when they are missing or fail."""

import shlex
import sys
from importlib import metadata

import pytest

import tiny
from specdec_jit import BuildError
from specdec_jit._jit import toolchain
from specdec_jit._jit.spec import Target


def fake_nvcc(path, version="12.4.131"):
    return tiny.script(path, f"echo release, V{version}; echo sm_80; echo sm_90")


@pytest.fixture
def hide_nvcc(tmp_path, monkeypatch):
    def hide():
        for name in ("SPECDEC_JIT_NVCC", "CUDA_HOME"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PATH", str(tmp_path / "path"))
        monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
        monkeypatch.setattr(sys, "prefix", str(tmp_path / "conda"))
        monkeypatch.setattr(toolchain, "DEFAULT_CUDA_HOME", tmp_path / "default")
        monkeypatch.setattr("torch.version.cuda", "13.0")

    return hide


def test_the_order_of_the_search(tmp_path, monkeypatch, hide_nvcc):
    hide_nvcc()
    places = ["default/bin", "conda/bin", "path", "site/nvidia/cu13/bin", "home/bin", "chosen"]
    for place in places:
        path = fake_nvcc(tmp_path / place / "nvcc")
        if place == "home/bin":
            monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
        if place == "chosen":
            monkeypatch.setenv("SPECDEC_JIT_NVCC", str(path))
        assert toolchain.find_nvcc().command == (str(path),)


def test_torch_for_cuda_12_prefers_the_system_toolkit(tmp_path, monkeypatch, hide_nvcc):
    hide_nvcc()
    monkeypatch.setattr("torch.version.cuda", "12.8")
    fake_nvcc(tmp_path / "site/nvidia/cu13/bin/nvcc", "13.0.88")
    fake_nvcc(tmp_path / "default/bin/nvcc", "12.8.93")
    assert toolchain.find_nvcc().version == "12.8.93"


def test_no_nvcc_lists_the_places_and_the_remedy(project, hide_nvcc):
    hide_nvcc()
    with pytest.raises(BuildError, match=r"no nvcc found.*CUDA_HOME.*PATH.*default.*`nvcc` extra"):
        tiny.answer(project.sources, Target(90))


def test_the_wheel_that_holds_no_nvcc_is_explained(monkeypatch, hide_nvcc):
    hide_nvcc()
    monkeypatch.setattr(metadata, "version", lambda name: "12.9.86")
    with pytest.raises(BuildError, match="nvidia-cuda-nvcc-cu12 wheel holds no nvcc"):
        toolchain.find_nvcc()


@pytest.mark.parametrize("setting", ["CUDA_HOME", "SPECDEC_JIT_NVCC", "CXX"])
def test_a_bad_setting_is_named(project, monkeypatch, setting):
    monkeypatch.setenv("SPECDEC_JIT_NVCC", str(fake_nvcc(project.sources / "nvcc")))
    monkeypatch.setenv(setting, "/nowhere")
    if setting == "CUDA_HOME":
        monkeypatch.delenv("SPECDEC_JIT_NVCC")
    with pytest.raises(BuildError, match=f"{setting} is '/nowhere'"):
        tiny.answer(project.sources, Target(90))


def test_an_nvcc_too_old_for_the_gpu(project, monkeypatch):
    monkeypatch.setenv("SPECDEC_JIT_NVCC", str(fake_nvcc(project.sources / "nvcc")))
    with pytest.raises(BuildError, match=r"nvcc 12\.4\.131 cannot compile for sm_120"):
        tiny.answer(project.sources, Target(120))


def test_a_gpu_too_old():
    with pytest.raises(BuildError, match="sm_80 or newer, not sm_75"):
        Target(75)


@pytest.mark.parametrize(
    ("sabotage", "words"),
    [
        ("kill -9 $$", "killed, most likely for lack of memory"),
        ("rm answer.h", "the header answer.h is missing"),
        ("echo garbage > answer.h", "failed with exit code 1"),
    ],
)
def test_a_failed_compile_gives_its_cause_and_can_be_retried(project, sabotage, words):
    project.compiler.behave(sabotage)
    with pytest.raises(BuildError, match=rf"{words}.*\ncompilers: .*g\+\+"):
        tiny.answer(project.sources)
    assert not list(project.cache.glob("*.so"))
    project.compiler.behave()
    assert tiny.answer(project.sources) == 42


def test_architectures_and_nvcc_versions_have_entries_of_their_own(
    project, nvcc, monkeypatch, hide_nvcc
):
    for arch, compiles in [(80, 1), (90, 2), (80, 2), (89, 2)]:  # sm_89 runs sm_80's code
        assert tiny.answer(project.sources, Target(arch)) == 42
        assert project.compiler.compiles == compiles
    body = f'[ "$1" = --version ] && echo V99.0.0 || exec {shlex.join(nvcc.command)} "$@"'
    monkeypatch.setenv("SPECDEC_JIT_NVCC", str(tiny.script(project.sources / "nvcc", body)))
    tiny.answer(project.sources, Target(90))
    assert project.compiler.compiles == 3
    hide_nvcc()
    assert tiny.answer(project.sources, Target(90)) == 42


def test_odd_names_for_every_folder(project, nvcc, tmp_path, monkeypatch):
    odd = tmp_path / "a b,c;$HOME `d` 'e' \"f\" é[*]"
    sources, compiler = tiny.write_sources(odd / "src"), tiny.Compiler(odd / "bin")
    toolkit = toolchain.toolkit_root(nvcc)
    (odd / "cuda" / "bin").mkdir(parents=True)
    for item in [*toolkit.iterdir(), *(toolkit / "bin").iterdir()]:
        twin = odd / "cuda" / item.relative_to(toolkit)
        if item.name == "nvcc":
            tiny.script(twin, "").write_bytes(item.read_bytes())
        elif not twin.exists():
            twin.symlink_to(item)
    monkeypatch.setenv("SPECDEC_JIT_NVCC", str(odd / "cuda/bin/nvcc"))
    monkeypatch.setenv("CXX", str(compiler.path))
    monkeypatch.setenv("SPECDEC_JIT_CACHE_DIR", str(odd / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(odd))
    assert tiny.answer(sources, Target(90)) == 42
