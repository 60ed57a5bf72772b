"""Times verification under forced schedules, to show what the library's own choice loses."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, product
from pathlib import Path

import torch

from specdec_jit._launch.libraries import library

from . import chains, trees
from . import harness as h
from .chain_pipelines import Shape

Schedule = tuple[int, int, int]  # teams to a request, blocks to a team and readers to a block
OWN_CHOICE = (0, 0, 0)


def _other_shapes() -> h.Cases:
    """Shapes that no other table has, so that a rule is not fitted to those."""
    rows = [(2, 163840, torch.bfloat16), (5, 129280, torch.bfloat16), (3, 65536, torch.float32)]
    for name, batch, row in product(chains.SERVED_MODES, (3, 12, 24, 48, 96, 192), rows):
        shape = Shape(batch, *row)
        case = partial(chains.case, shape, chains.MODES[name], chains.DRAFTERS["good"])
        yield f"other {name} {chains.served_name(shape, 'good')}", case


def candidates(batch: int, nodes: int, processors: int) -> Iterator[Schedule]:
    """Those that neither leave most of the device idle nor ask for it several times over."""
    crews = sorted({1, 2, 3, 4, 8, -(-nodes // 2), nodes} & {*range(nodes + 1)})
    for teams, blocks, readers in product(crews, (1, 2, 4, 8, 16), (4, 8, 16)):
        to_a_row, warps = blocks * readers, batch * teams * blocks * (readers + 1)
        is_busy = to_a_row == 128 or warps >= 12 * processors
        if to_a_row <= 128 and is_busy and warps <= 100 * processors:
            yield teams, blocks, readers


def _time_us(case: h.Case, schedule: Schedule) -> float:
    teams, blocks, readers = schedule
    force = library("verify", case.inputs[0].target.device).exports.force_schedule
    force(blocks, readers, teams, 0)
    try:
        return h.time_us([partial(case.runners["ours"], each) for each in case.inputs], 3)[0]
    finally:
        force(0, 0, 0, 0)


def report(only: str, path: Path | None) -> None:
    processors, figures = torch.cuda.get_device_properties().multi_processor_count, {}
    for name, make in chain(chains.cases(), trees.cases(), _other_shapes()):
        if not re.search(only, name):
            continue
        torch.manual_seed(0)
        case = make()
        h.rest()
        batch, nodes, _ = case.inputs[0].target.shape
        times = {s: _time_us(case, s) for s in (*candidates(batch, nodes, processors), OWN_CHOICE)}
        own, best = times[OWN_CHOICE], min(times, key=times.__getitem__)
        print(f"{name:52} {own:6.1f} is {own / times[best]:.2f}x the time of {best}", flush=True)
        figures[name] = [(*schedule, us) for schedule, us in times.items()]
        if path:
            path.write_text(json.dumps(figures))
