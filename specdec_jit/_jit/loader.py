"""From the description of a module or a cubin to the thing itself: from the cache, or compiled."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import settings
from .cache import Cache, log, stem_of
from .compile import compile_artifact
from .errors import BuildError
from .ffi import tvm_ffi
from .spec import Artifact, Cubin, Target, digest_of, ffi_version_for, read_sources
from .toolchain import Toolchain


class _Job:
    def __init__(
        self, artifact: Artifact, sources: dict[str, bytes], target: Target, cache: Cache
    ) -> None:
        self.artifact, self.sources, self.target, self.cache = artifact, sources, target, cache
        self.stem = self._stem(target)

    def __str__(self) -> str:
        return f"{self.artifact.name} for {self.target}"

    def _stem(self, target: Target, ffi: str | None = None) -> str:
        source = digest_of(self.artifact, target, self.sources)
        return stem_of(self.artifact.name, target, source, ffi or ffi_version_for(self.artifact))

    def _entries(self, compiler: str | None, ffi: str | None = None) -> Iterator[Path]:
        for target in self.target.served_by():
            yield from self.cache.find(self._stem(target, ffi), compiler)

    def open_cached(self, compiler: str | None) -> Any | None:
        """Open an entry by that compiler or by any."""
        opened = (self.open(path) for path in self._entries(compiler))
        return next((own for own in opened if own is not None), None)

    def open(self, path: Path) -> Any | None:
        """A library that lacks its exports is deleted, so that it can be built again."""
        try:
            if isinstance(self.artifact, Cubin):
                return path.read_bytes()
            library = tvm_ffi.load_module(str(path))
        except (OSError, RuntimeError) as error:
            raise BuildError(
                f"could not load {path}: {error}. It may have been built on a newer system, or lie "
                f"on a file system mounted noexec; set {settings.CACHE_DIR} to another folder."
            ) from None
        if not self.artifact.witness or library.implements_function(self.artifact.witness):
            return library
        log.warning("specdec_jit: discarding %s, which was linked without its exports", path)
        with suppress(OSError):
            path.unlink()
        return None

    def absence(self) -> str:
        found = (self.cache.find_unreadable(self._stem(t)) for t in self.target.served_by())
        if path := next(filter(None, found), None):
            return f"{self} cannot be loaded, as this user has no permission to read {path}"
        own = ffi_version_for(self.artifact)
        for ffi in {entry.ffi for entry in self.cache.entries()} - {own, None} if own else ():
            if any(self._entries(None, ffi)):
                return (
                    f"{self} in {self.cache.root} was built with tvm-ffi {ffi}, but this "
                    f"environment has tvm-ffi {own}"
                )
        return f"{self} is not in {self.cache.root}"

    def compile(self, toolchain: Toolchain) -> bytes:
        try:
            with tempfile.TemporaryDirectory(prefix="specdec_jit-") as work:
                return compile_artifact(
                    self.artifact, self.sources, self.target, toolchain, Path(work)
                )
        except (BuildError, OSError) as error:
            raise BuildError(f"could not compile {self}: {error}") from None

    def publish(self, content: bytes, toolchain: Toolchain, cache: Cache) -> Path:
        return cache.publish(self.stem, toolchain.digest(), content, self.artifact.suffix)


class Prebuilder:
    """Fills a cache with the best that this machine's compilers can build for one target."""

    def __init__(self, root: Path, target: Target, cache: Cache) -> None:
        self._sources, self._cache = read_sources(root), cache
        self._toolchain = Toolchain.find(target)
        self._target = self._toolchain.best_for(target)

    def build(self, artifact: Artifact) -> Path:
        cache, toolchain = self._cache, self._toolchain
        job = _Job(artifact, self._sources, self._target, cache)
        if found := next(cache.find(job.stem, toolchain.digest()), None):
            return found
        if not cache.is_writable():
            raise BuildError(f"cannot write to {cache.root}; choose another {settings.CACHE_DIR}")
        with cache.lock(job.stem):
            found = next(cache.find(job.stem, toolchain.digest()), None)
            return found or job.publish(job.compile(toolchain), toolchain, cache)


class Loader:
    """Loads modules, as their functions, and cubins, as their bytes, for one target.

    It reads the sources and the settings once. So all that it loads belongs together, even if the
    package is upgraded under a running process.
    """

    def __init__(self, root: Path, target: Target) -> None:
        self._sources, self._target = read_sources(root), target
        self._cache = Cache(settings.cache_dir())
        self._toolchain: Toolchain | None = None
        self.obstacle = (  # why it cannot compile, or ""
            f"{settings.NO_COMPILE} forbids compiling. Prebuild with "
            "`python -m specdec_jit build`, using these versions of specdec_jit and tvm-ffi."
        )
        if settings.may_compile():
            try:
                self._toolchain, self.obstacle = Toolchain.find(target), ""
            except BuildError as error:
                self.obstacle = str(error)

    def absence(self, artifact: Artifact) -> str:
        """Say why the cache cannot supply it."""
        return self._job(artifact, self._target).absence()

    def load_if_cached(self, artifact: Artifact) -> Any | None:
        """Never run a compiler, or wait for one."""
        job, toolchain = self._job(artifact, self._target), self._toolchain
        cached = job.open_cached(toolchain.digest()) if toolchain else None
        if cached is None and not (toolchain and self._cache.is_writable()):
            return job.open_cached(None)
        return cached

    def load(self, artifact: Artifact) -> Any:
        """Compile it first if the cache lacks it."""
        if (cached := self.load_if_cached(artifact)) is not None:
            return cached
        job, toolchain = self._job(artifact, self._target), self._toolchain
        if toolchain is None:
            raise BuildError(f"{job.absence()}, and {self.obstacle}")
        try:
            return _build_and_open(self._job(artifact, toolchain.best_for(self._target)), toolchain)
        except BuildError as error:
            if (cached := job.open_cached(None)) is None:
                raise BuildError(f"{job.absence()}, and {error}") from None
            log.warning("specdec_jit: using the %s that another compiler built: %s", job, error)
        return cached

    def _job(self, artifact: Artifact, target: Target) -> _Job:
        return _Job(artifact, self._sources, target, self._cache)


def _build_and_open(job: _Job, toolchain: Toolchain) -> Any:
    cache = job.cache
    with cache.lock(job.stem):
        if (cached := job.open_cached(toolchain.digest())) is not None:
            return cached
        log.warning("specdec_jit: compiling %s into %s", job, cache.root)
        content = job.compile(toolchain)
        try:
            return _publish_and_open(job, content, toolchain, cache)
        except OSError as error:
            log.warning(
                "specdec_jit: could not store %s in %s (%s), so the next process will compile it "
                "again. Set %s to a writable folder.",
                *(job, cache.root, error.strerror, settings.CACHE_DIR),
            )
    with tempfile.TemporaryDirectory(prefix="specdec_jit-") as private:
        return _publish_and_open(job, content, toolchain, Cache(Path(private)))


def _publish_and_open(job: _Job, content: bytes, toolchain: Toolchain, cache: Cache) -> Any:
    if (opened := job.open(job.publish(content, toolchain, cache))) is None:
        raise BuildError(f"{job} was linked without its exports\ncompilers: {toolchain}")
    return opened
