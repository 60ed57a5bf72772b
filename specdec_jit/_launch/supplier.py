"""Supplies a module with the variants of its kernel, as its calls come to need them."""

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import islice
from typing import Any

from .._jit.cache import log
from .._jit.errors import BuildError
from .._jit.loader import Loader
from .._jit.spec import Cubin
from .modules import Variants

_may_wait = contextvars.ContextVar("may_wait", default=False)
_background: list[threading.Thread] = []
_one_at_a_time = threading.Lock()  # a server needs its other cores


@contextlib.contextmanager
def warm_up() -> Iterator[None]:
    """Let the calls in this block wait until their tuned kernels have been compiled.

    Elsewhere only an op's first call waits for a compiler. A later call of a new kind runs a
    general kernel, which gives the same results more slowly, until the tuned one has been compiled
    in the background. A CUDA graph keeps the kernel that it captured, so make a server's warm-up
    calls, or its captures, in this block. With prebuilt kernels it makes no difference.
    """
    for thread in _background.copy():
        thread.join()
    with waiting_for_compilers():
        yield


@contextlib.contextmanager
def waiting_for_compilers() -> Iterator[None]:
    token = _may_wait.set(True)
    try:
        yield
    finally:
        _may_wait.reset(token)


class Supplier:
    """Starts at once on the first general variant, which takes the longest to compile.

    The module and the other variants compile in turn beside it, so that it has a core to itself
    on a machine with two.
    """

    def __init__(self, variants: Variants, loader: Loader) -> None:
        self._variants, self._loader = variants, loader
        self._generals: dict[Cubin, Future[bytes]] = {c: Future() for c in variants.generals()}
        self._unstarted = dict(self._generals)
        for cubin in islice(self._generals, 1):
            self._general(cubin)

    def await_generals(self) -> None:
        """From then on, no call has to wait for a compiler."""
        for general in [self._general(cubin) for cubin in self._generals]:
            general.result()

    def supply(self, exports: Any, number: int) -> None:
        """Give the module a kernel for the calls that need this variant. 0 is the general one."""
        cubin = self._variants.cubin(number) if number else self._variants.general()
        general = self._general(self._variants.general(number))
        if cubin in self._generals:
            tuned: bytes | None = general.result()
        elif _may_wait.get():
            tuned = self._load_tuned(cubin)
        else:
            tuned = self._loader.load_if_cached(cubin)
        exports.serve_variant(number, tuned or general.result())
        if tuned is None and not _may_wait.get():
            log.warning(
                "specdec_jit: %s is not compiled yet, so a slower kernel serves its calls, and the "
                "graphs that capture them. Prebuild, or call it in `specdec_jit.warm_up()`.",
                cubin.name,
            )
            thread = threading.Thread(
                target=self._upgrade, args=(exports, cubin), name="specdec_jit"
            )
            thread.start()
            _background.append(thread)

    def _general(self, cubin: Cubin) -> Future[bytes]:
        if self._unstarted.pop(cubin, None):
            threading.Thread(target=self._load_general, args=(cubin,), name="specdec_jit").start()
        return self._generals[cubin]

    def _load_general(self, cubin: Cubin) -> None:
        try:
            self._generals[cubin].set_result(self._loader.load(cubin))
        except Exception as error:
            self._generals[cubin].set_exception(error)

    def _load_tuned(self, cubin: Cubin) -> bytes | None:
        try:
            return self._loader.load(cubin)
        except BuildError as error:
            self.await_generals()  # if those have failed too, their error is the one to see
            log.warning("specdec_jit: a slower kernel serves in place of one, as %s", error)
            return None

    def _upgrade(self, exports: Any, cubin: Cubin) -> None:
        with _one_at_a_time:
            # A process that is ending finishes the compile in progress, and starts no other.
            if threading.main_thread().is_alive() and (tuned := self._load_tuned(cubin)):
                exports.serve_variant(cubin.variant, tuned)
