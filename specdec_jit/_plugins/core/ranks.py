"""Lets the ranks of a model agree on whether the plugin runs, since it draws other tokens.

They meet in the store of their process group. A collective would hang, or be paired with one of the
engine's, if a rank did not have the plugin.
"""

import json
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from ... import __version__

# The ranks have just made their process groups together, so one that takes longer will not come.
_ROLL_CALL = timedelta(seconds=60)
_LOADING = timedelta(hours=2)  # One rank may load its model that much sooner than another.

Groups = Sequence[dist.ProcessGroup]


def call_roll(groups: Groups, settings: str = "") -> None:
    """Check that each rank has this version of the plugin, with these settings.

    Raises:
        RuntimeError: if one has not, which ends start-up.
    """
    versions = _gather(groups, f"specdec_jit {__version__} {settings}".strip(), _ROLL_CALL)
    if len(set(versions.values())) > 1:
        found = "; ".join(f"rank {rank} has {own}" for rank, own in sorted(versions.items()))
        raise RuntimeError(f"All ranks need the same specdec_jit and settings, but {found}.")


def common_refusal(groups: Groups, refusal: str, work: str) -> str:
    """Return why all ranks decline, or "" if each can do the same `work`, having no `refusal`."""
    verdicts = _gather(groups, json.dumps([refusal, work]), _LOADING)
    for rank, verdict in sorted(verdicts.items()):
        if theirs := json.loads(verdict)[0]:
            return refusal or f"rank {rank} has declined, because {theirs}"
    if len(set(verdicts.values())) > 1:
        return "the ranks' engines differ. Install the same release on each"
    return refusal


def _gather(groups: Groups, message: str, timeout: timedelta) -> dict[str, str]:
    """By rank. What one group has learnt goes on to the next, so a grid of groups learns all."""
    known = {str(dist.get_rank()): message} if groups else {}
    for group in groups:
        store, own = group.get_group_store(), dist.get_rank()
        turn = store.add(f"specdec_jit/turns/{own}", 1)
        store.set(f"specdec_jit/{turn}/{own}", json.dumps(known))
        for rank in dist.get_process_group_ranks(group):
            key = f"specdec_jit/{turn}/{rank}"
            try:
                store.wait([key], timeout)
            except RuntimeError as error:
                raise RuntimeError(
                    f"specdec_jit's plugin is on in rank {own}, but rank {rank} has not answered. "
                    "Ranks with different samplers would corrupt the text. Install specdec_jit and "
                    "set SPECDEC_JIT_PLUGIN on every node, or on none."
                ) from error
            known |= json.loads(store.get(key))
    return known
