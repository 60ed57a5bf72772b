"""Engines that start processes of their own, each of which loads the plugin for itself."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import engines
import pytest
from platform_setup import HAS_GPU

from helpers import environment

LAUNCH = Path(__file__).with_name("launch.py")
loopback = urllib.request.build_opener(urllib.request.ProxyHandler({}))


two_ranks = pytest.mark.skipif(HAS_GPU, reason="it puts two ranks on the CPU")

ONE_RANK_LACKS_IT = """
import datetime, multiprocessing, os, pathlib, sys
import engines
from specdec_jit._plugins.core import ranks

ranks._ROLL_CALL = datetime.timedelta(seconds=10)
if multiprocessing.current_process().name.endswith("Worker-1"):
    del os.environ["SPECDEC_JIT_PLUGIN"]
if __name__ == "__main__":
    engines.start(pathlib.Path(sys.argv[1]), tensor_parallel_size=2)
"""


@two_ranks
def test_start_up_fails_if_a_rank_lacks_the_plugin(tmp_path):
    (script := tmp_path / "start.py").write_text(ONE_RANK_LACKS_IT)
    own = environment(VLLM_ENABLE_V1_MULTIPROCESSING=0, VLLM_WORKER_MULTIPROC_METHOD="spawn")
    own["PYTHONPATH"] += f":{LAUNCH.parent}"
    command = [sys.executable, script, tmp_path]
    done = subprocess.run(command, env=own, capture_output=True, text=True, timeout=600)
    log = done.stdout + done.stderr
    assert done.returncode and "on in rank 0, but rank 1 has not answered" in log, log
    assert "is active" not in log


@two_ranks
def test_the_openai_server_with_batch_sharded_sampling(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = engines.arguments(tmp_path, draft_sample_method="probabilistic")
    arguments |= {"host": "127.0.0.1", "port": port, "served_model_name": "tiny"}
    arguments |= {"tensor_parallel_size": 2, "enable_batch_sharded_sampling": True}
    command = [
        "vllm.entrypoints.cli.main",
        "serve",
        arguments.pop("model"),
        *engines.as_flags(arguments),
    ]
    log, metrics = tmp_path / "log", tmp_path / "metrics"
    metrics.mkdir()

    def counted(name):
        with loopback.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def complete(**settings):
        body = json.dumps({"model": "tiny", "prompt": "Hello", "max_tokens": 5} | settings)
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/completions",
            body.encode(),
            {"Content-Type": "application/json"},
        )
        with loopback.open(request, timeout=600) as response:
            return json.load(response)["choices"]

    with log.open("w") as stream:
        server = subprocess.Popen(
            [sys.executable, LAUNCH, *command],
            env=environment(SPECDEC_JIT_PLUGIN="require", PROMETHEUS_MULTIPROC_DIR=metrics),
            stdout=stream,
            stderr=stream,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + 900
        while "Application startup complete" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(1)
        digits = {"structured_outputs": {"regex": "[0-9]{3}"}}
        choices = complete(n=3, seed=1, top_k=5, **digits)
        assert all(choice["text"].isdigit() for choice in choices)
        assert len({choice["text"] for choice in choices}) > 1
        # A request's text does not depend on the rank that verifies it, nor on its route.
        (second,) = complete(seed=2, top_k=5, logprobs=1, logit_bias={"300": 1}, **digits)
        assert second["text"] == choices[1]["text"]
        assert len(second["logprobs"]["token_logprobs"]) == 4
        # Each request has had a step for its prompt, and each rank has counted its own requests.
        least = 4 + counted("vllm:spec_decode_num_drafts_total")
        while counted('specdec_jit:request_steps_total{route="plugin"}') < least:
            assert time.monotonic() < deadline
            time.sleep(1)
        assert counted('specdec_jit:request_steps_total{route="engine"}') == 0
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    assert log.read_text().count("is active") == 1 and "flagged" not in log.read_text()
    assert "2-bit copy" in log.read_text()
    assert "Batch-sharded sampling enabled" in log.read_text()
