"""Which variant a call asks for, and when a call may wait for it. None of this needs a GPU."""

import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from call_kinds import KINDS, mixed_batch, verify
from helpers import DTYPES, misaligned
from specdec_jit import (
    BuildError,
    DenseProbs,
    Sampling,
    SparseProbs,
    sample,
    verify_chain,
    verify_tree,
    warm_up,
)
from specdec_jit._jit import loader
from specdec_jit._jit.spec import Target
from specdec_jit._launch import libraries, supplier
from specdec_jit._launch.modules import VARIANTS, artifacts_for
from specdec_jit._ops import drawn
from specdec_jit._ops.history import _START

VERIFY = VARIANTS["verify"]
FIRST, SECOND = VERIFY.tuned()[:2]


class Asked(Exception):
    pass


@pytest.fixture
def variant_for(nvcc, monkeypatch, unload):
    """The GPU's module names its variant before it calls CUDA, so it can be given CPU tensors."""

    def supply(exports, number):
        raise Asked(VERIFY.cubin(number))

    def ask(call, *arguments, **keywords):
        with pytest.raises(Asked) as asked:
            call(*arguments, **keywords)
        return asked.value.args[0]

    # No GPU at hand has loaded this target's module, which would have its variants already.
    is_ampere = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 8
    history = libraries.library("history", torch.device("cpu"))
    monkeypatch.setattr(libraries, "target_of", lambda device: Target(90 if is_ampere else 80))
    monkeypatch.setattr(libraries, "Supplier", lambda *_: SimpleNamespace(supply=supply))
    unload()
    libraries.ready_exports[_START, -1] = history.exports.start_history  # which has no variants
    return ask


def test_a_prebuilt_folder_has_a_tuned_kernel_for_every_call(variant_for):
    asked = {
        variant_for(verify, mixed_batch(3, size, dtype, kind))
        for kind in KINDS
        for dtype in DTYPES
        for size in (64, 67)
    }
    assert len(asked) > 50 and asked <= {*artifacts_for(Target(90))} & {*VERIFY.tuned()}


@pytest.mark.parametrize(
    ("keep", "is_tree", "name"),
    [
        (9, False, "chains_filters_block_rule_sparse_drafts_marks"),
        (9, True, "trees_filters_every_rule_sparse_drafts_marks"),
        (0, False, "general"),
    ],
)
def test_only_a_q_that_remembers_takes_a_kernel_with_marks(
    variant_for, monkeypatch, keep, is_tree, name
):
    logits, tokens = torch.zeros(2, 3, 64), torch.zeros(2, 2 + is_tree).int()
    q = (SparseProbs if keep else DenseProbs).empty(2, 2 + is_tree, keep or 64)
    monkeypatch.setattr(drawn._RESTORE, "launch", lambda *_: None)  # It would call CUDA.
    tree = {"parents": torch.arange(-1, 2), "drafting": "mixed"} if is_tree else {}
    call = partial(verify_tree if is_tree else verify_chain, logits, tokens, rule="block", **tree)
    assert variant_for(call, draft_probs=q).name == f"verify_{name}_float32"
    plain = variant_for(call, draft_probs=q._replace(drawn=None))
    assert "marks" not in plain.name and plain in VERIFY.tuned()


def test_python_and_the_kernels_number_variants_alike(variant_for):
    logits, tokens = torch.zeros(2, 3, 64), torch.zeros(2, 2).int()
    half = logits.half()
    asked = [
        variant_for(sample, logits[:, 0]),
        variant_for(sample, misaligned(half[:, 0]), top_k=3),
        variant_for(verify_chain, half, tokens, half[:, :2], rule="block"),
        variant_for(verify_chain, half, tokens, logits[:, :2]),
        variant_for(verify_chain, logits.bfloat16(), tokens, stop_tokens=tokens, logprobs=True),
        variant_for(
            verify_chain, half, tokens, sampling=Sampling(min_tokens=1, stop_tokens=tokens)
        ),
    ]
    assert [cubin.name.removeprefix("verify_") for cubin in asked] == [
        "fixed_drafts_chains_float32",
        "fixed_drafts_chains_filters_ragged_float16",
        "sampled_drafts_chains_block_rule_float16",
        "sampled_drafts_chains_any_row",
        "fixed_drafts_chains_bfloat16",
        "fixed_drafts_chains_filters_edits_float16",
    ]


@pytest.fixture
def module(nvcc, project, monkeypatch):
    """A supplier whose compiler returns a cubin's name, for tuned ones only once it may."""

    def compile_artifact(cubin, *_):
        if cubin not in VERIFY.generals():
            assert made.may_finish.wait(60)
        if cubin in made.broken:
            raise BuildError("it is broken")
        return cubin.name.encode()

    def start():
        own = supplier.Supplier(VERIFY, loader.Loader(project.sources, Target(90)))
        made.await_generals = own.await_generals
        return lambda cubin: own.supply(made, cubin.variant)

    def serve_variant(number, content):
        made.serving[number] = content.decode()

    made = SimpleNamespace(may_finish=threading.Event(), broken=[], serving={})
    made.start, made.serve_variant = start, serve_variant
    monkeypatch.setattr(loader, "compile_artifact", compile_artifact)
    return made


def while_serving(supply, cubin):
    """A new thread is outside the `warm_up` that surrounds every test."""
    thread = threading.Thread(target=supply, args=(cubin,))
    thread.start()
    thread.join(30)
    assert not thread.is_alive()


def test_a_later_call_gets_the_general_kernel_and_does_not_wait(module, caplog):
    while_serving(module.start(), FIRST)
    assert module.serving == {FIRST.variant: VERIFY.general().name}
    assert f"{FIRST.name} is not compiled yet" in caplog.text
    module.may_finish.set()
    with warm_up():
        assert module.serving == {FIRST.variant: FIRST.name}


def test_the_launch_for_logprobs_has_a_general_kernel_of_its_own(module):
    (tuned,) = (cubin for cubin in VERIFY.tuned() if cubin.name == "verify_logprobs_float16")
    while_serving(module.start(), tuned)
    assert module.serving == {tuned.variant: "verify_logprobs_any_row"}
    module.may_finish.set()
    with warm_up():
        assert module.serving == {tuned.variant: tuned.name}


def test_a_first_call_awaits_the_general_kernels_that_it_does_not_use(module):
    module.broken = VERIFY.generals()[-1:]
    module.start()
    with pytest.raises(BuildError, match="it is broken"):
        module.await_generals()


def test_a_warm_up_waits_and_leaves_its_kernels_to_later_processes(module, caplog):
    module.may_finish.set()
    module.start()(FIRST)
    assert module.serving.pop(FIRST.variant) == FIRST.name
    module.may_finish.clear()
    while_serving(module.start(), FIRST)
    assert module.serving == {FIRST.variant: FIRST.name} and "not compiled yet" not in caplog.text


def test_the_general_kernel_serves_in_place_of_one_that_does_not_compile(module, caplog):
    module.may_finish.set()
    module.broken.append(SECOND)
    module.start()(SECOND)
    assert module.serving == {SECOND.variant: VERIFY.general().name}
    assert "it is broken" in caplog.text


def test_without_the_general_kernel_the_call_fails(module):
    module.may_finish.set()
    module.broken += [VERIFY.general(), FIRST]
    with pytest.raises(BuildError, match="verify_general"):
        module.start()(FIRST)
