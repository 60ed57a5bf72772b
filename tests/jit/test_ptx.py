"""No path through a kernel reads a register that it has not written, whatever the source says."""

import re
import subprocess
from collections import defaultdict

import pytest

from specdec_jit._jit.spec import NVCC_FLAGS
from specdec_jit._launch.abi import SOURCES
from specdec_jit._launch.modules import VARIANTS

pytestmark = pytest.mark.slow

GENERALS = [cubin for family in VARIANTS.values() for cubin in family.generals()]
STATEMENT = re.compile(r"(\$L\w+):|(@!?%p\d+\s+)?([a-z][\w.:]*)([^;]*);")
REGISTER = re.compile(r"%(?:r|rd|f|fd|p)\d+")  # the 16-bit ones also copy the padding of structs
WRITTEN = re.compile(r"\s*(\{[^}]*\}|[^,\[]*)")


@pytest.fixture
def ptx_of(nvcc, tmp_path):
    def compile_unit(unit, *flags):
        command = [*nvcc.command, *NVCC_FLAGS, "-arch=compute_90", f"-I{SOURCES}", *flags]
        subprocess.run([*command, "-ptx", unit, "-o", tmp_path / "unit.ptx"], check=True)
        return (tmp_path / "unit.ptx").read_text()

    return compile_unit


def undefined_registers(ptx):
    """Those that are live at the entry of the only kernel."""
    body = re.sub(r"//.*|\.(reg|pragma|shared|local) [^;%\[]*", "", ptx.partition(".entry")[2])
    live, written, successors = defaultdict(set), defaultdict(set), defaultdict(set)
    block = "entry"
    for found in STATEMENT.finditer(body, body.index("{")):
        label, guard, operation, operands = found.groups("")
        if label:
            successors[block].add(label)
            block = label
            continue
        results = "" if operation.startswith(("bar", "bra")) else WRITTEN.match(operands)[0]
        live[block] |= {*REGISTER.findall(guard + operands[len(results) :])} - written[block]
        written[block] |= {*REGISTER.findall(results)}
        if operation.startswith(("bra", "ret")):
            successors[block] |= {operands.strip(), found.end()} if guard else {operands.strip()}
            block = found.end()
    while True:
        before = sum(map(len, live.values()))
        for block, following in reversed(successors.items()):
            live[block] |= set().union(*(live[other] for other in following)) - written[block]
        if sum(map(len, live.values())) == before:
            return live["entry"]


@pytest.mark.parametrize("cubin", GENERALS, ids=lambda cubin: cubin.name)
def test_the_general_kernels_use_no_undefined_value(ptx_of, cubin):
    ptx = ptx_of(SOURCES / cubin.unit, f"-DSPECDEC_VARIANT={cubin.variant}")
    assert undefined_registers(ptx) == set()


@pytest.mark.parametrize(("start", "count"), [("", 1), ("= 0", 0)])
def test_a_planted_one_is_found(ptx_of, tmp_path, start, count):
    unit = tmp_path / "planted.cu"
    unit.write_text(f"__global__ void k(float* p) {{ float x {start}; if (*p) x = p[1]; *p = x; }}")
    assert len(undefined_registers(ptx_of(unit))) == count
