"""Finding compilers, and what is said when they are missing or fail."""

import shlex
import subprocess
import sys
from importlib import metadata

import pytest
import torch

import tiny
from specdec_jit import BuildError
from specdec_jit._jit import cache, toolchain
from specdec_jit._jit.spec import Target
from specdec_jit._launch import libraries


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


def test_rocm_is_named(monkeypatch):
    monkeypatch.setattr("torch.version.hip", "6.4")
    with pytest.raises(BuildError, match=r"needs an NVIDIA GPU.*ROCm"):
        libraries.target_of(torch.device("cuda"))


@pytest.mark.parametrize(
    ("arch", "serving"),
    [(89, [89, 88, 86, 85, 84, 83, 82, 81, 80]), (87, [87]), (101, [101]), (103, [103, 102, 100])],
)
def test_tegra_shares_no_binaries(arch, serving):
    assert [target.arch for target in Target(arch).served_by()] == serving


def test_a_gpu_newer_than_nvcc_takes_the_code_of_its_generation(project, nvcc):
    assert [tiny.answer(project.sources, Target(109)) for _ in range(2)] == [42, 42]
    (entry,) = cache.Cache(project.cache).entries()
    assert 100 <= Target.named(entry.target).arch < 109 and project.compiler.compiles == 1


@pytest.mark.parametrize("launcher", ["", "env A=1 "])
def test_nvcc_gets_the_compiler_and_the_flags_in_cxx(project, nvcc, monkeypatch, launcher):
    checks = 'static_assert(CHOSEN && sizeof(TEXT) == sizeof("a, b"));'
    (project.sources / "kernel.cu").write_text(checks)
    tiny.script(project.sources / "g++-99", f'exec {project.compiler.real} -DCHOSEN=1 "$@"')
    monkeypatch.setenv("PATH", str(project.sources), prepend=":")
    monkeypatch.setenv("CXX", f"""{launcher}g++-99 -pthread '-DTEXT="a, b"' -B {project.sources}""")
    assert tiny.answer(project.sources, Target(90)) == 42


def test_cxx_may_hold_relative_paths(project, monkeypatch):
    monkeypatch.chdir(project.compiler.path.parents[1])
    monkeypatch.setenv("CXX", "env bin/g++")
    assert tiny.answer(project.sources) == 42 and project.compiler.compiles == 1


@pytest.mark.parametrize("link", ["nvcc itself", "a program that goes by its name, like ccache"])
def test_nvcc_as_a_link(project, nvcc, tmp_path, monkeypatch, link):
    real = toolchain.toolkit_root(nvcc) / "bin/nvcc"
    by_name = f'case $0 in */nvcc) exec {shlex.quote(str(real))} "$@";; esac; exit 1'
    launcher = tiny.script(tmp_path / "launcher/cache", by_name)
    (tmp_path / "nvcc").symlink_to(real if link == "nvcc itself" else launcher)
    monkeypatch.setenv("SPECDEC_JIT_NVCC", str(tmp_path / "nvcc"))
    assert tiny.answer(project.sources, Target(90)) == 42


@pytest.mark.parametrize("target", [None, 90])
def test_a_library_needs_no_cxx_library_of_the_process(project, request, target):
    if target:
        request.getfixturevalue("nvcc")
    if not toolchain.has_static_library(toolchain.find_cxx()):
        pytest.skip("the compiler has no libstdc++.a")
    (project.sources / "answer.h").write_text(
        "#include <string>\n#define ANSWER std::stoi(std::to_string(40).replace(1, 1, 1, '2'))\n"
    )
    assert tiny.answer(project.sources, Target(target)) == 42
    (entry,) = cache.Cache(project.cache).entries()
    needs = subprocess.check_output(["readelf", "--dynamic", entry.path], text=True)
    assert "libc.so" in needs and "libstdc++" not in needs


@pytest.mark.parametrize("flaw", ["ends the process", "lacks a symbol"])
def test_a_library_that_does_not_load_is_not_published(project, monkeypatch, flaw):
    header = project.sources / "flaw.inc"
    header.write_text(
        "#include <unistd.h>\n__attribute__((constructor)) static void leave() { _exit(3); }"
        if flaw == "ends the process"
        else 'extern int absent; __attribute__((visibility("default"))) int* use = &absent;'
    )
    with monkeypatch.context() as patch:
        patch.setenv("CXX", f"{project.compiler.path} -include {header}")
        with pytest.raises(BuildError, match=r"the library does not load\ncompilers: .*-include"):
            tiny.answer(project.sources)
    assert not list(project.cache.glob("*.so"))
    assert tiny.answer(project.sources) == 42


@pytest.mark.parametrize(
    ("sabotage", "words"),
    [
        ("kill -9 $$", "killed, most likely for lack of memory"),
        ("echo '#error -- unsupported GNU version!' > answer.h", "too new.*set CXX"),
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
