import logging

import platform_setup  # noqa: F401
import pytest


@pytest.fixture
def messages():
    """What the plugin logs. vLLM's loggers do not pass that on to pytest's."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    handler.addFilter(lambda record: record.name == log.name)  # The counters come at any time.
    log = logging.getLogger("vllm.specdec_jit")
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    yield lines
    log.removeHandler(handler)
