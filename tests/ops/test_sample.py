import pytest
import torch

import oracle
from helpers import DTYPES, INF, NAN, TRIALS, P, follows, misaligned, repeated
from specdec_jit import sample
from specdec_jit._ops import seeds as seeding


@pytest.mark.parametrize("temperature", [1.0, 0.6])
@pytest.mark.parametrize("seed", [None, 3, "each"])
def test_follows_the_target(device, temperature, seed):
    logits = repeated(P, TRIALS)
    seed = torch.arange(TRIALS) if seed == "each" else seed
    tokens = sample(logits, temperature=temperature, seed=seed, offset=0)
    assert follows(tokens, oracle.law(logits[0], temperature))
    assert not follows(tokens, oracle.law(logits[0], temperature * 1.05))


def test_one_seed_over_positions_follows_the_target_with_no_memory(device):
    tokens = sample(
        repeated(P, TRIALS), seed=torch.full((TRIALS,), 7), offset=torch.arange(TRIALS) + 2**32 - 99
    )
    pairs = torch.outer(torch.tensor(P), torch.tensor(P))
    assert follows(tokens[::2] * 4 + tokens[1::2], pairs)
    assert not follows(tokens[::2] * 4 + tokens[::2], pairs)


@pytest.mark.parametrize("size", [3000, 140000])
def test_mass_spread_over_stripes_lanes_and_tiles(device, size):
    """The ids share stripes, lanes and places in every combination, as their random numbers do."""
    ids = [
        a + b + c for a in (0, 1024, size // 1024 * 1024, 131072) for b in (0, 8) for c in (0, 257)
    ]
    ids = sorted({token for token in ids if token < size})
    logits = torch.full((size,), -INF)
    logits[ids] = torch.linspace(-101, -99, len(ids))[torch.randperm(len(ids))]
    trials = TRIALS if device.type == "cuda" else min(20000, 3 * 10**8 // size)
    tokens = sample(logits.expand(trials, -1), seed=1, offset=0)
    assert follows(tokens, oracle.law(logits))
    assert not follows(tokens, oracle.law(logits, 2))


def test_a_long_flat_tail_gets_its_share(device):
    logits = torch.zeros(5000)
    logits[77] = 8
    tokens = sample(logits.expand(20000, -1), seed=2, offset=0)
    assert follows(tokens // 50, oracle.law(logits).view(-1, 50).sum(1))
    assert not follows(tokens // 50, oracle.law(logits, 0.97).view(-1, 50).sum(1))


def test_huge_equal_logits_share_evenly(device):
    logits = torch.full((2050,), -INF)
    logits[[0, 8, 2049]] = -1e30
    tokens = sample(logits.expand(9000, -1), seed=4, offset=0)
    assert follows(tokens, oracle.law(logits))
    assert not follows(tokens.clamp(max=8), oracle.law(logits))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 3, 8193, 50257, 151936, 2**22])
def test_greedy_takes_the_first_largest(device, dtype, size):
    logits = torch.randn(3, size).round().to(dtype)
    assert torch.equal(sample(logits, temperature=0).long(), oracle.law(logits, 0).argmax(-1))


@pytest.mark.parametrize("token", [0, 5, 8192])
def test_never_leaves_the_only_possible_token(device, token):
    logits = torch.full((8193,), -INF)
    logits[token] = -3
    assert (sample(logits.expand(2000, -1)) == token).all()


@pytest.mark.parametrize("padding", [50.0, NAN])
def test_padding_beyond_a_slice_is_not_read(device, padding):
    logits = torch.zeros(2000, 1024, dtype=torch.bfloat16)
    logits[:, 1000:] = padding
    tokens = sample(logits[:, :1000], seed=0, offset=0)
    assert torch.equal(tokens, sample(logits[:, :1000].contiguous(), seed=0, offset=0))
    assert 990 < tokens.max() < 1000


def test_dtype_and_layout_do_not_change_the_draw(device):
    logits = (torch.randn(64, 6000) * 16).round() / 8
    expected = sample(logits, seed=5, offset=0)
    for dtype in DTYPES:
        same = logits.to(dtype)
        for view in (same, misaligned(same), same.repeat_interleave(2, 1)[:, ::2]):
            assert torch.equal(sample(view, seed=5, offset=0), expected)


def test_generators(device):
    logits = torch.zeros(50, 1000)
    generator = torch.Generator(device).manual_seed(1)
    first, second = (sample(logits, generator=generator) for _ in range(2))
    assert first.unique().numel() > 40
    assert not torch.equal(first, second)
    assert torch.equal(sample(logits, generator=generator.manual_seed(1)), first)


def test_every_bit_of_a_seed_counts(device):
    logits = torch.zeros(8, 1000)
    seeds = [0, 1, 2**32, 2**63, 2**64 - 1]
    assert len({tuple(sample(logits, seed=seed, offset=0).tolist()) for seed in seeds}) == len(
        seeds
    )
    assert torch.equal(sample(logits, seed=-1, offset=0), sample(logits, seed=2**64 - 1, offset=0))


@pytest.mark.gpu
def test_a_seed_reserved_on_the_host_follows_the_generators_state(cuda):
    logits, generator = torch.zeros(50, 1000), torch.cuda.default_generators[cuda.index]
    torch.rand(3)
    state = generator.get_state()
    first, between, second = sample(logits), torch.rand(9), sample(logits)
    assert not torch.equal(first, second)
    generator.set_state(state)
    assert not torch.equal(torch.rand(9), between)
    generator.set_state(state)
    assert torch.equal(sample(logits), first)


def test_reserved_seeds_differ_by_seed_and_by_turn():
    class Counting:
        def __init__(self, seed):
            self.initial_seed, self.offset = lambda: seed, 0

        def get_offset(self):
            return self.offset

        def set_offset(self, offset):
            assert offset % 4 == 0  # as torch demands
            self.offset = offset

    generators = [Counting(seed) for seed in (0, 1, 2**24, 2**64 - 1)]
    seeds = [seeding._reserve_seed(generator) for generator in generators * 50]
    assert len(set(seeds)) == 200 and all(-(2**63) <= seed < 2**63 for seed in seeds)
    assert seeding._reserve_seed(Counting(0)) == seeds[0]
