"""The folder of compiled libraries and cubins.

An entry is one file, `<module>-<target>-<source hash>-<compiler hash>-<content hash>.so` or
`.cubin`. A library also has `+ffi<version of tvm-ffi>` after its source hash. One rename publishes
an entry together with its checksum, so readers need no lock, and nothing depends on file times or
on where the folder is.
"""

import logging
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock

from .spec import digest

log = logging.getLogger("specdec_jit")

_LONGEST_BUILD_SECONDS = 600

_HASH = "([0-9a-f]{16})"
_STEM = rf"(\w+)-(cpu|sm_\d+)-{_HASH}(?:\+ffi([\w.]+))?"
_ENTRY = re.compile(rf"{_STEM}-{_HASH}-{_HASH}\.(?:so|cubin)")
_LEFTOVER = re.compile(rf"{_STEM}(\.lock|-[0-9a-f]{{32}}\.part)")


def stem_of(module: str, target: object, source: str, ffi: str | None) -> str:
    """What the entries of all compilers have in common."""
    return f"{module}-{target}-{source}" + (f"+ffi{ffi}" if ffi else "")


@dataclass(frozen=True)
class Entry:
    path: Path
    module: str
    target: str
    source: str
    ffi: str | None
    compiler: str
    content: str

    def is_whole(self) -> bool:
        """Check the bytes: loading a truncated library would kill the process."""
        try:
            return digest(self.path.read_bytes()) == self.content
        except OSError:
            return False


@dataclass(frozen=True)
class Cache:
    root: Path

    def _names(self) -> list[str]:
        try:
            return sorted(os.listdir(self.root))
        except OSError:
            return []

    def entries(self) -> list[Entry]:
        matches = filter(None, map(_ENTRY.fullmatch, self._names()))
        return [Entry(self.root / match[0], *match.groups()) for match in matches]

    def find(self, stem: str, compiler: str | None) -> Iterator[Path]:
        """Find the intact entries with this stem, by that compiler or by any."""
        prefix = f"{stem}-{compiler or ''}"
        fitting = (entry for entry in self.entries() if entry.path.name.startswith(prefix))
        return (entry.path for entry in fitting if entry.is_whole())

    def find_unreadable(self, stem: str) -> Path | None:
        """Find what this user is not permitted to read: such an entry, or the whole folder."""
        try:
            for name in os.listdir(self.root):
                if name.startswith(stem) and _ENTRY.fullmatch(name):
                    (self.root / name).open("rb").close()
        except OSError as error:
            return Path(error.filename) if isinstance(error, PermissionError) else None
        return None

    def is_writable(self) -> bool:
        with suppress(OSError):
            self.root.mkdir(parents=True, exist_ok=True)
        return self.root.is_dir() and os.access(self.root, os.W_OK | os.X_OK)

    def publish(self, stem: str, compiler: str, content: bytes, suffix: str) -> Path:
        path = self.root / f"{stem}-{compiler}-{digest(content)}{suffix}"
        part = self.root / f"{stem}-{uuid.uuid4().hex}.part"
        try:
            with part.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            part.replace(path)
        finally:
            with suppress(OSError):
                part.unlink()
        return path

    @contextmanager
    def lock(self, stem: str) -> Iterator[None]:
        """Let one builder in at a time. The lock dies with its holder.

        It only saves work. So a builder goes ahead without it where the file system has no locks,
        or once it has waited for longer than a build takes.
        """
        lock = filelock.FileLock(self.root / f"{stem}.lock")
        with ExitStack() as held:
            with suppress(OSError, NotImplementedError):
                try:
                    held.enter_context(lock.acquire(timeout=0))
                except filelock.Timeout:
                    log.warning(
                        "specdec_jit: waiting for another build, which holds %s", lock.lock_file
                    )
                    held.enter_context(lock.acquire(timeout=_LONGEST_BUILD_SECONDS))
            yield

    def clean(self) -> int:
        """Delete what we wrote and nothing else, and return the number of entries."""
        names = self._names()
        for name in names:
            if _ENTRY.fullmatch(name) or _LEFTOVER.fullmatch(name):
                (self.root / name).unlink(missing_ok=True)
        return sum(bool(_ENTRY.fullmatch(name)) for name in names)
