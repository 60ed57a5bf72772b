import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import oracle
from helpers import DTYPES, INF, NAN, misaligned
from specdec_jit import softmax


def assert_close(actual, logits, temperature=1.0):
    expected = oracle.law(logits, temperature)
    torch.testing.assert_close(actual.double(), expected, rtol=2e-5, atol=1e-30)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 3, 512, 8193, 32000, 50257, 151936, 262144, 300001])
def test_matches_float64_and_stays_inside_its_output(device, dtype, size):
    logits = (torch.randn(3, size) * 3).to(dtype)
    guarded = torch.full((3 * size + 16,), -7.0)
    out = guarded[8:-8].view(3, size)
    assert softmax(logits, 0.7, out=out) is out
    assert_close(out, logits, 0.7)
    assert (guarded[:8] == -7).all() and (guarded[-8:] == -7).all()


def test_the_largest_vocabulary(device):
    logits = torch.randn(1, 2**22).bfloat16()
    assert_close(softmax(logits), logits)


@pytest.mark.parametrize("out_dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [5, 4096, 4099])
def test_narrow_outputs_are_the_rounded_float32_ones(device, out_dtype, size):
    logits = torch.randn(4, size) * 4
    assert torch.equal(softmax(logits, out_dtype=out_dtype), softmax(logits).to(out_dtype))


@pytest.mark.parametrize("rows", [1, 256])
def test_masked_logits(device, rows):
    logits = torch.full((rows, 131072), -INF, dtype=torch.bfloat16)
    logits[:, 70000], logits[:, -1] = 0, 1
    probabilities = softmax(logits)
    assert_close(probabilities[:, [70000, -1]], logits[:, [70000, -1]])
    assert probabilities.count_nonzero() == 2 * rows


def test_huge_logits(device):
    assert softmax(torch.tensor([-1e30, -1e30])).tolist() == [0.5, 0.5]
    assert softmax(torch.tensor([3e38, -3e38])).tolist() == [1, 0]


@pytest.mark.parametrize("temperature", [1.0, 0.0])
def test_broken_rows_are_nan_and_harm_no_other(device, temperature):
    logits = torch.randn(5, 9000)
    logits[1], logits[2, 8000], logits[3, 17], logits[4] = NAN, NAN, INF, -INF
    probabilities = softmax(logits, temperature)
    assert_close(probabilities[0], logits[0], temperature)
    assert probabilities[1:].isnan().all()


@pytest.mark.parametrize("size", [1000, 151936])
@pytest.mark.parametrize("temperature", [1e-3, 1e-30, 1e-44])
def test_tiny_temperature(device, size, temperature):
    logits = torch.full((size,), -15.0)
    logits[size // 3] = 37
    assert 1 - 1e-6 <= softmax(logits, temperature)[size // 3] <= 1


def test_temperature_per_row(device):
    logits = torch.tensor([1, 2, 3, -INF]).expand(5, 4)
    probabilities = softmax(logits, torch.tensor([0, 1, -1, NAN, INF]))
    assert probabilities[0].tolist() == [0, 0, 1, 0]
    assert probabilities[1].tolist() == pytest.approx([0.0900, 0.2447, 0.6652, 0], abs=1e-4)
    assert probabilities[2:].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_greedy_ties_go_to_the_lowest_id(device, dtype):
    logits = torch.full((2, 300000), -1.0, dtype=dtype)
    logits[0, [2300, 2049 + 256, 262144 + 5]] = 4
    logits[1, 270000], logits[1, 280000] = -0.0, 0.0
    assert softmax(logits, 0).nonzero().tolist() == [[0, 2300], [1, 270000]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_layout_does_not_change_a_bit(device, dtype):
    whole = torch.randn(4, 4096).to(dtype)
    before = whole.clone()
    views = [whole[:, :4000], whole[:, 1:4001], whole[:, ::2], whole[0].expand(4, -1), whole.T]
    for view in [*views, misaligned(whole)]:
        expected = softmax(view.contiguous())
        assert torch.equal(softmax(view), expected)
        assert torch.equal(softmax(view, out=misaligned(expected * 0)), expected)
    assert torch.equal(whole, before)


def test_temperature_forms(device):
    logits = torch.randn(3, 2, 50)
    each = torch.tensor([0.5, 1.0, 2.0])
    expected = torch.stack([softmax(logits[i], each[i].item()) for i in range(3)])
    strided = each.repeat_interleave(2)[::2]
    for form in (each, each.double(), strided, each[:, None, None], each[:, None].expand(3, 2)):
        assert torch.equal(softmax(logits, form), expected)
    assert torch.equal(softmax(logits, torch.tensor(0.5)), softmax(logits, 0.5))
    assert torch.equal(softmax(logits), softmax(logits, 1))


def test_no_rows(device):
    assert softmax(torch.empty(0, 7), torch.empty(0)).shape == (0, 7)


def test_many_short_rows(device):
    logits = torch.randn(70000, 8)
    assert_close(softmax(logits), logits)


@given(
    shape=st.lists(st.integers(1, 4), max_size=4),
    size=st.integers(1, 3000),
    dtype=st.sampled_from(DTYPES),
    temperature=st.sampled_from([0.0, 0.25, 1.0, 7.0]),
    shuffle=st.randoms(),
)
def test_any_shape_and_order_of_axes(device, shape, size, dtype, temperature, shuffle):
    order = shuffle.sample(range(len(shape)), len(shape))
    logits = torch.randn(*shape, size).to(dtype).permute(*order, -1)
    assert_close(softmax(logits, temperature), logits, temperature)
