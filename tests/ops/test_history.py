"""A TokenHistory counts what it is given, however that arrives."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import capture, history_of
from specdec_jit import Sampling, Status, TokenHistory, sample, verify_chain

SIZE = 2100
PROBED = [0, 1, 5, 1023, 1024, 1025, 2047, 2099]
MOST_COUNT = 2**21 - 1


def seen(history, slot, size=SIZE):
    """The counts of the probed tokens, and which are anywhere in the text, by their penalties."""
    tokens = torch.tensor(PROBED)
    logits = torch.full((len(tokens), 1, size + 1), -torch.inf)
    history = copy.copy(history)
    history._size += 1  # so that it is taken beside these logits

    def logit(start, rival, **penalty):
        """Each token meets the last one, which no history holds."""
        logits[range(len(tokens)), 0, tokens], logits[:, 0, -1] = start, rival
        result = verify_chain(
            *(logits, tokens.new_zeros(len(tokens), 0)),
            sampling=Sampling(0, history=history, **penalty),
            slots=torch.full_like(tokens, slot),
            logprobs=True,
        )
        assert not result.status.any()
        return rival + result.logprobs[:, 0].double().neg().expm1().log()

    counts = logit(-1, 0, frequency_penalty=2**-6).add(1).mul(-64).round()
    return counts.int().tolist(), (logit(-1, 0, repetition_penalty=2) < -1.5).tolist()


def expected(prompt, output):
    return [output.count(t) for t in PROBED], [t in prompt + output for t in PROBED]


texts = st.lists(st.sampled_from([-1, *PROBED]) | st.integers(0, SIZE - 1), max_size=40)


def test_starting_and_extending_agree(device):
    history = TokenHistory(3, SIZE)

    @given(texts, texts, st.lists(st.tuples(st.sampled_from([0, 2]), texts), max_size=5))
    def check(prompt, output, rows):
        history.start(0, prompt, output)
        history.start(2, torch.tensor(output, dtype=torch.int32))
        tokens = torch.tensor([row + [-1] * (40 - len(row)) for _, row in rows]).view(-1, 40).long()
        slots = torch.tensor([slot for slot, _ in rows]).int()
        assert not history.extend(tokens, slots).any()
        added = {s: [t for slot, row in rows if slot == s for t in row] for s in (0, 2)}
        assert seen(history, 0) == expected(prompt, output + added[0])
        assert seen(history, 1) == expected([], [])
        assert seen(history, 2) == expected(output, added[2])

    check()


def test_every_token_of_a_tile_can_be_seen(device):
    history = TokenHistory(1, SIZE)
    for _ in range(2):
        history.extend(torch.randperm(SIZE)[None])
    assert seen(history, 0) == ([2] * 8, [True] * 8)
    sampling = Sampling(0, frequency_penalty=1, history=history)
    logits = torch.randn(1, SIZE)
    assert sample(logits, sampling=sampling).item() == logits.argmax().item()


def test_a_context_of_a_million_tokens(device):
    prompt, output = torch.randint(2, 151936, (2, 500_000))
    output[:200_000], output[200_000:399_999] = 0, 1
    history = history_of(prompt[None], output[None], 151936)
    logits = torch.full((1, 151936), -1e9)
    logits[0, :2] = torch.tensor([0.5, 0])
    sampling, picks = Sampling(0, frequency_penalty=1, history=history), []
    for _ in range(4):
        picks.append(sample(logits, sampling=sampling))
        history.extend(picks[-1])
    assert torch.cat(picks).tolist() == [1, 0, 1, 0]


def status_under(history, slots):
    sampling = Sampling(presence_penalty=1, history=history)
    drafts = torch.zeros(slots, 0).int()
    return verify_chain(torch.zeros(slots, 1, 9), drafts, sampling=sampling).status.tolist()


def test_what_cannot_be_counted_spoils_its_slot_until_it_starts_again(device):
    history = TokenHistory(4, 9)
    history.start(2, [], torch.full((MOST_COUNT - 1,), 4))
    tokens = torch.tensor([[1, 9], [-2, 1], [4, -1], [1, 1]])
    assert history.extend(tokens).tolist() == [Status.BAD_TOKEN] * 2 + [0, 0]
    slots = torch.tensor([2, 4, -1])
    assert history.extend(tokens[2].expand(3, 2), slots).tolist() == [4, 16, 16]
    assert status_under(history, 4) == [Status.BAD_SETTING] * 3 + [0]
    history.start(0, [3])
    history.start(3, [], torch.full((MOST_COUNT + 1,), 4))
    assert status_under(history, 4) == [0] + [Status.BAD_SETTING] * 3


@pytest.mark.gpu
def test_a_wild_id_on_the_gpu_spoils_its_slot(cuda):
    texts = torch.tensor([[1, 9], [1, 2], [-5, 2]])
    assert status_under(history_of(texts, texts[[1, 1, 1]], 9), 3) == [8, 0, 8]
    assert status_under(history_of(texts[[1, 1, 1]], texts, 9), 3) == [8, 0, 8]


@pytest.mark.gpu
def test_starting_never_waits_for_the_gpu(cuda):
    history, prompt, queued = TokenHistory(3, SIZE), torch.arange(9).cpu(), torch.cuda.Event()
    texts = [prompt.tolist(), prompt.clone(), prompt.cuda()]
    for _ in range(2):  # The first round loads the kernels, and fills torch's pools of memory.
        torch.cuda.synchronize()
        torch.cuda._sleep(2_000_000_000)
        queued.record()
        for slot, text in enumerate(texts):
            history.start(slot, text, text[:2])
    assert not queued.query()
    texts[1].zero_()
    assert all(seen(history, slot) == expected(texts[0], [0, 1]) for slot in range(3))


@pytest.mark.gpu
def test_a_step_can_be_captured(cuda):
    history, logits = TokenHistory(1, 9), -torch.arange(9.0)[None]
    sampling = Sampling(0, presence_penalty=100, history=history)

    def step():
        history.extend(tokens := sample(logits, sampling=sampling))
        return tokens

    step()
    graph, tokens = capture(step)
    history.start(0, [], [1])
    assert [(graph.replay(), tokens.item())[1] for _ in range(3)] == [0, 2, 3]


def test_a_step_can_be_compiled(device):
    history, logits = TokenHistory(1, 9), -torch.arange(9.0)[None]
    sampling = Sampling(0, presence_penalty=100, history=history)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(logits):
        history.extend(tokens := sample(logits, sampling=sampling))
        return tokens

    assert [step(logits).item() for _ in range(3)] == [0, 1, 2]


def test_texts_as_users_hold_them(device):
    with torch.inference_mode():
        history = TokenHistory(np.int64(2), np.int32(SIZE))
    forms = [(5, 1024), np.array([5, 1024]), [np.int64(5), 1024], range(5, 1025, 1019)]
    for form in [*forms, torch.tensor([5, 0, 1024], device="cpu")[::2]]:
        history.start(np.int8(1), [], form)
        assert seen(copy.deepcopy(history), 1) == expected([], [5, 1024])


def test_a_bad_argument_is_named(device):
    history, tokens = TokenHistory(2, 9), torch.zeros(2, 3).int()
    for call, arguments, error, message in [
        (TokenHistory, (0, 9), ValueError, "slots must be at least 1"),
        (TokenHistory, (1, 2**22 + 1), ValueError, "vocabulary_size must be"),
        (TokenHistory, (1, 9.0), TypeError, "vocabulary_size must be an int"),
        (TokenHistory, (1, 9, "meta"), ValueError, "must be on a CPU or CUDA device"),
        (history.start, (2, []), ValueError, "slot must be from 0 to 1"),
        (history.start, (-1, []), ValueError, "slot must be from 0 to 1"),
        (history.start, (0, [9]), ValueError, "prompt must hold ids below 9 or -1, got 9"),
        (history.start, (0, [], [-2]), ValueError, "output must hold ids below 9"),
        (history.start, (0, [1.5]), TypeError, "prompt must be int32 or int64"),
        (history.start, (0, "text"), TypeError, "prompt must be a tensor or a list"),
        (history.start, (0, None), TypeError, "prompt must be a tensor or a list"),
        (history.start, (0, tokens), ValueError, "prompt must have one dimension"),
        (history.extend, (tokens[:1],), ValueError, "tokens must have shape .* a row per slot"),
        (history.extend, (tokens[None],), ValueError, "tokens must have shape"),
        (history.extend, (tokens.float(),), TypeError, "tokens must be int32 or int64"),
        (history.extend, (tokens, tokens[0]), ValueError, "slots must have shape"),
        (history.extend, ([[1], [2]],), TypeError, "tokens must be a tensor"),
    ]:
        with pytest.raises(error, match=message):
            call(*arguments)


@pytest.mark.parametrize("op", [sample, verify_chain])
def test_a_history_that_could_not_count_every_token_is_refused(device, op):
    sampling = Sampling(presence_penalty=1.0, history=TokenHistory(1, 9))
    no_drafts = () if op is sample else (torch.zeros(1, 0).int(),)

    def call(size):
        return op(torch.zeros(1, *[1] * len(no_drafts), size), *no_drafts, sampling=sampling)

    call(8), call(9)
    with pytest.raises(ValueError, match=r"history has a vocabulary_size of 9, but .* has 10"):
        call(10)


def test_a_copy_made_under_inference_mode_serves_outside_it(device):
    with torch.inference_mode():
        history = copy.deepcopy(TokenHistory(1, SIZE))
    history.start(0, [1], [5])
    history.extend(torch.tensor([5]))
    assert seen(history, 0) == expected([1], [5, 5])
