"""The cache under races, damage and change."""

import errno
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tvm_ffi

import tiny
from helpers import environment, run_python
from specdec_jit import BuildError
from specdec_jit._jit import cache, spec


def start_builder(project):
    code = "import sys, tiny; print('ready', flush=True); input(); print(tiny.answer(sys.argv[1]))"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, "-c", code, project.sources], env=environment(), **pipes
    )


def release(builders):
    for builder in builders:
        assert builder.stdout.readline() == "ready\n"
    for builder in builders:
        print(file=builder.stdin, flush=True)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_first_call_compiles_and_says_so_once(project, caplog):
    assert [tiny.answer(project.sources) for _ in range(2)] == [42, 42]
    assert project.compiler.compiles == 1
    assert caplog.messages == [f"specdec_jit: compiling tiny for cpu into {project.cache}"]


def test_eight_processes_compile_once(project):
    builders = [start_builder(project) for _ in range(8)]
    release(builders)
    assert [builder.communicate(timeout=120)[0] for builder in builders] == ["42\n"] * 8
    assert project.compiler.compiles == 1


def test_eight_threads_compile_once(project):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(tiny.answer, [project.sources] * 8)) == [42] * 8
    assert project.compiler.compiles == 1


def test_a_killed_builder_whose_compiler_lives_on(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    project.compiler.hold.touch()
    builder = start_builder(project)
    release([builder])
    wait_until(lambda: project.compiler.compiles == 1)
    builder.kill()
    builder.communicate()
    monkeypatch.setenv("CXX", project.compiler.real)
    assert tiny.answer(project.sources) == 42
    project.compiler.hold.unlink()


def test_a_slow_builder_is_waited_for(project, caplog):
    project.compiler.hold.touch()
    with ThreadPoolExecutor(2) as pool:
        answers = pool.map(tiny.answer, [project.sources] * 2)
        wait_until(lambda: "waiting for another build" in caplog.text)
        project.compiler.hold.unlink()
        assert list(answers) == [42, 42]
    assert project.compiler.compiles == 1


def test_a_fork_while_another_thread_builds(project):
    code = """
import os, pathlib, signal, sys, threading, time, tiny
sources, log, hold = sys.argv[1:]
thread = threading.Thread(target=tiny.answer, args=[sources])
thread.start()
while not os.path.exists(log):
    time.sleep(0.02)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(tiny.answer(sources))
os.unlink(hold)
thread.join()
print(os.waitstatus_to_exitcode(os.wait()[1]), tiny.answer(sources))
"""
    compiler = project.compiler
    compiler.hold.touch()
    assert run_python("-c", code, project.sources, compiler.log, compiler.hold).stdout == "42 42\n"


@pytest.mark.parametrize("code", [None, errno.ENOSYS, errno.ENOLCK, errno.ESTALE])
def test_a_file_system_whose_locks_do_not_work(project, monkeypatch, code):
    def flock(descriptor, operation):
        if code:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", flock)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tiny.answer, [project.sources] * 4)) == [42] * 4
    assert not list(project.cache.glob("*.part"))


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_library_is_rebuilt_once(project, kept):
    path = tiny.prebuild(project)
    os.truncate(path, int(path.stat().st_size * kept))
    assert [tiny.answer(project.sources) for _ in range(2)] == [42, 42]
    assert project.compiler.compiles == 2


def test_publishing_again_spares_users_of_the_old_file(project):
    running = tiny.load(project.sources)
    (entry,) = cache.Cache(project.cache).entries()
    inode = entry.path.stat().st_ino
    stem = cache.stem_of(entry.module, entry.target, entry.source, entry.ffi)
    cache.Cache(project.cache).publish(stem, entry.compiler, entry.path.read_bytes(), ".so")
    assert entry.path.stat().st_ino != inode
    assert running.answer() == 42


def test_a_full_disk_publishes_nothing_and_still_serves(project, monkeypatch, caplog):
    def fsync(descriptor):
        if str(project.cache) in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    assert tiny.answer(project.sources) == 42
    assert {path.suffix for path in project.cache.iterdir()} <= {".lock"}
    assert "No space left" in caplog.text


def test_an_unwritable_cache_falls_back_and_names_the_setting(project, monkeypatch, caplog):
    monkeypatch.setenv("SPECDEC_JIT_CACHE_DIR", str(project.sources / "tiny.cc" / "cache"))
    assert tiny.answer(project.sources) == 42
    assert "Set SPECDEC_JIT_CACHE_DIR" in caplog.text


def test_a_warm_cache_is_only_read(project, monkeypatch):
    tiny.answer(project.sources)
    monkeypatch.delattr(cache.Cache, "lock")
    monkeypatch.delattr(cache.Cache, "publish")
    assert tiny.answer(project.sources) == 42
    # Even one from another compiler, if it cannot be added to.
    monkeypatch.setattr(cache.Cache, "is_writable", lambda self: False)
    project.compiler.behave(version="other")
    assert tiny.answer(project.sources) == 42


def test_whatever_decides_the_library_rebuilds_it(project, monkeypatch):
    header = project.sources / "answer.h"

    def edit_header():
        before = header.stat()
        header.write_text("#define ANSWER 43\n")
        os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))

    tiny.answer(project.sources)
    changes = [
        edit_header,
        lambda: (project.sources / "tiny.cc").write_text(tiny.SOURCE + "\n"),
        lambda: monkeypatch.setattr(spec, "CXX_FLAGS", (*spec.CXX_FLAGS, "-g")),
        lambda: monkeypatch.setattr(spec.tvm_ffi, "__version__", "0.1.999"),
        lambda: project.compiler.behave(version="other"),
        lambda: monkeypatch.setenv("CXX", f"{project.compiler.path} -g1"),
    ]
    for count, change in enumerate(changes, 2):
        change()
        assert tiny.answer(project.sources) == 43
        assert project.compiler.compiles == count


def test_moves_and_file_times_rebuild_nothing(project, tmp_path, monkeypatch):
    tiny.answer(project.sources)
    sources = shutil.move(project.sources, tmp_path / "moved src")
    monkeypatch.setenv("SPECDEC_JIT_CACHE_DIR", str(shutil.move(project.cache, tmp_path / "moved")))
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, time.time() + (3600 if path.suffix == ".h" else -3600)))
    assert tiny.answer(sources) == 42
    assert project.compiler.compiles == 1


def test_the_switch_that_forbids_compiling(project, monkeypatch):
    monkeypatch.setenv("SPECDEC_JIT_NO_COMPILE", "1")
    with pytest.raises(BuildError, match=r"tiny for cpu is not in .*SPECDEC_JIT_NO_COMPILE"):
        tiny.answer(project.sources)
    assert not project.cache.exists()
    tiny.prebuild(project)
    assert tiny.answer(project.sources) == 42


def test_clean_removes_only_our_files(project):
    tiny.answer(project.sources)
    theirs = ["my-job-0123456789abcdef-1.part", "my-job-0123456789abcdef.lock", "theirs.so"]
    for name in theirs:
        (project.cache / name).touch()
    assert cache.Cache(project.cache).clean() == 1
    assert sorted(os.listdir(project.cache)) == theirs


def test_a_first_call_after_the_main_thread_has_returned(project):
    code = """
import sys, threading, torch
def late():
    threading.main_thread().join()
    import tiny
    print(tiny.answer(sys.argv[1]))
threading.Thread(target=late).start()
"""
    done = run_python("-c", code, project.sources)
    assert done.stdout == "42\n" and "Traceback" not in done.stderr


def test_another_compilers_entry_serves_when_ours_fails(project, caplog):
    tiny.answer(project.sources)
    project.compiler.behave("exit 1", version="other")
    assert tiny.answer(project.sources) == 42
    assert project.compiler.compiles == 2 and "another compiler built" in caplog.text


def test_a_library_without_its_exports_is_never_kept(project, monkeypatch):
    hiding = project.sources.parent / "hide"
    hiding.write_text("{ local: *; };")
    wrapper = f'exec {project.compiler.real} "$@" -Wl,--version-script={hiding}'
    with monkeypatch.context() as patch:
        patch.setenv("CXX", str(tiny.script(hiding.with_name("g++"), wrapper)))
        with pytest.raises(BuildError, match="answer"):
            tiny.load(project.sources)
    assert not cache.Cache(project.cache).entries() and tiny.answer(project.sources) == 42


def test_a_cached_library_without_its_exports_is_built_again(project, caplog):
    tiny.prebuild(project)
    store, empty = cache.Cache(project.cache), project.sources.parent / "empty.so"
    (entry,) = store.entries()
    subprocess.run([project.compiler.real, "-shared", "-xc++", os.devnull, "-o", empty], check=True)
    entry.path.unlink()
    stem = cache.stem_of(entry.module, entry.target, entry.source, entry.ffi)
    store.publish(stem, entry.compiler, empty.read_bytes(), ".so")
    assert tiny.answer(project.sources) == 42 and "without its exports" in caplog.text
    assert store.entries() == [entry]


def test_a_folder_for_another_tvm_ffi_names_both_versions(project, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tvm_ffi, "__version__", "0.0.7")
        tiny.prebuild(project)
    monkeypatch.setenv("SPECDEC_JIT_NO_COMPILE", "1")
    with pytest.raises(BuildError, match=f"tvm-ffi 0.0.7, .* tvm-ffi {tvm_ffi.__version__}"):
        tiny.load(project.sources)


@pytest.mark.parametrize("locked", ["entry", "folder"])
def test_what_may_not_be_read_is_named(project, monkeypatch, locked):
    entry = tiny.prebuild(project)
    path = entry if locked == "entry" else project.cache

    def denying(function):  # file modes would not hold up root
        def denied(own, *arguments, **keywords):
            if own == path:
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(own))
            return function(own, *arguments, **keywords)

        return denied

    monkeypatch.setattr(Path, "open", denying(Path.open))
    monkeypatch.setattr(os, "listdir", denying(os.listdir))
    monkeypatch.setenv("SPECDEC_JIT_NO_COMPILE", "1")
    with pytest.raises(BuildError, match=re.escape(f"no permission to read {path},")):
        tiny.answer(project.sources)
