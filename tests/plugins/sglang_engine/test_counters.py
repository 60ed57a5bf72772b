"""Each step of a request is counted once, under the route that it has taken."""

from types import SimpleNamespace as Fields
from unittest import mock

import pytest
from sglang.srt.speculative.base_spec_worker import BaseSpecWorker
from test_accepts import made
from test_startup import start

from helpers import run_python
from specdec_jit._plugins.sglang import accepts
from specdec_jit._plugins.sglang.port import names


def committed(plugin, step):
    plugin.commit(mock.Mock(), step.step, None, logits_output=step.output)
    return {route: steps for route, steps in plugin.counters.totals().routes.items() if steps}


@pytest.mark.parametrize(
    ("route", "settings", "logprobs"),
    [
        ("plugin", {"top_k": 1}, None),
        ("plugin", {"presence_penalty": 1.0}, None),
        ("plugin", {"presence_penalty": 1.0}, {"tops": [0, 2, 5]}),
        ("plugin", {"logit_bias": {3: 1.0}}, None),
        ("plugin", {"logit_bias": {3: 1.0}}, {}),
        ("mixed", {}, {"chosen_ids": [3]}),
        ("mixed", {"presence_penalty": 1.0}, {"chosen_ids": [3]}),
    ],
)
def test_a_batch_is_counted_by_route(route, settings, logprobs, plugin, server, hopper):
    start(hopper)
    step = made("chain", server, [settings] * 3)[0]()
    if logprobs is not None:
        step.ask_for_logprobs(**logprobs)
    step.run()
    assert committed(plugin, step) == {route: 3}
    (step := made("chain", server, [{}])[0]()).run()
    assert committed(plugin, step)["plugin"] == 1 + 3 * (route == "plugin")


def test_a_step_that_is_handed_back_is_the_engines(plugin, server, hopper):
    start(hopper)
    step = made("dflash", server, [{}] * 2)[0]()
    given = {"candidates": step.tokens, "next_token_logits": step.logits}
    plugin.accept(names.DFLASH, mock.Mock(), **given, sampling_info=step.info, threshold_acc=0.5)
    assert committed(plugin, step) == {"engine": 2}


@pytest.mark.parametrize(
    ("kind", "is_captured", "route"),
    [("chain", False, "engine"), ("chain", True, "plugin"), ("dflash", True, "engine")],
)
def test_a_step_that_reaches_no_hook_may_be_a_replay(
    kind, is_captured, route, plugin, server, hopper, monkeypatch
):
    monkeypatch.setattr(plugin, "_is_in_graphs", False)
    monkeypatch.setattr(accepts, "is_captured", lambda _: is_captured)
    made("chain", server, [{}])[0]().run()
    start(hopper)
    assert committed(plugin, made(kind, server, [{"top_k": 1}])[0]()) == {route: 1}


def test_accepted_drafts_are_counted_as_they_reach_the_host(plugin, server, hopper):
    own = mock.create_autospec(BaseSpecWorker, instance=True).on_verify_complete_cpu
    worker = start(hopper, draft_worker=Fields(on_verify_complete_cpu=own)).draft_worker
    worker.on_verify_complete_cpu([0, 3, 1, 3], batch_size=4)
    own.assert_called_once_with([0, 3, 1, 3], batch_size=4)
    assert plugin.counters.totals().reached == [4, 3, 2, 2]


PUBLISH = """
import prometheus_client as client, prometheus_client.multiprocess, torch
from specdec_jit._plugins.core import counters, drafts

own = counters.Counters()
own.begin(None, lambda: 7, drafts.Teacher(2, 1, torch.device("cpu")))
for _ in range(2):
    own.add("mixed", 3), own.accepted.update([0, 2, 2])
    own._outlet.publish(own.totals())
client.multiprocess.MultiProcessCollector(shared := client.CollectorRegistry())
print(client.generate_latest(shared).decode())
"""


def test_the_totals_reach_the_folder_that_the_engines_metrics_come_from(tmp_path):
    assert {
        'specdec_jit:request_steps_total{route="mixed"} 6.0',
        "specdec_jit:flagged_steps_total 7.0",
        'specdec_jit:steps_accepting_total{drafts="0"} 6.0',
        'specdec_jit:steps_accepting_total{drafts="2"} 4.0',
        'specdec_jit:draft_temperature_scale{position="1"} 1.0',
    } <= {*run_python("-c", PUBLISH, PROMETHEUS_MULTIPROC_DIR=tmp_path).stdout.splitlines()}
