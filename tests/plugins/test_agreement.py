"""The ranks of a model all run the plugin or none does, whichever engine they belong to."""

import json

import pytest

from helpers import run_python

# Four ranks in a grid of two groups each. The last one differs in the way that is named.
RANKS = """
import datetime, json, pathlib, sys, torch, torch.distributed as dist
from specdec_jit._plugins.core import ranks

def run(rank, folder, difference):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=4)
    grid = [[0, 1], [2, 3]], [[0, 2], [1, 3]]
    groups = [dist.new_subgroups_by_enumeration(own)[0] for own in grid]
    ranks._ROLL_CALL = datetime.timedelta(seconds=3 if difference == "absent" else 60)
    own = difference if rank == 3 else ""
    ranks.__version__ = "0.0.1" if own == "version" else ranks.__version__
    try:
        for _ in range(2 * (own != "absent")):  # A process may start a second engine.
            ranks.call_roll(groups, f"with keep={own == 'setting'}")
            said = ranks.common_refusal(groups, "it is old" * (own == "refusal"), own == "work")
        said = "absent" if own == "absent" else said
    except RuntimeError as error:
        said = f"fails: {error}"
    pathlib.Path(folder, str(rank)).write_text(json.dumps(said))
    dist.barrier()

torch.multiprocessing.start_processes(run, tuple(sys.argv[1:]), 4, start_method="fork")
"""


@pytest.mark.parametrize(
    ("difference", "expected"),
    [
        ("none", ""),
        ("absent", "has not answered"),
        ("version", "rank 3 has specdec_jit 0.0.1"),
        ("setting", "with keep=False; rank 3 has"),
        ("refusal", "rank 3 has declined, because it is old"),
        ("work", "engines differ"),
    ],
)
def test_every_rank_learns_of_one_that_differs(difference, expected, tmp_path):
    run_python("-c", RANKS, tmp_path, difference, GLOO_SOCKET_IFNAME="lo")
    for said in (json.loads((tmp_path / str(rank)).read_text()) for rank in range(3)):
        assert expected in said and bool(said) == bool(expected)
        assert said.startswith("fails") == (difference in ("absent", "version", "setting"))
