"""The softmax cases."""

from functools import partial

import torch

import specdec_jit

from . import harness as h


def _case(rows: int, vocabulary: int, dtype: torch.dtype) -> h.Case:
    count = rows * vocabulary
    inputs = h.rotation(
        lambda: h.model_like_logits(rows, vocabulary).to(dtype), count * dtype.itemsize
    )
    t = h.full(rows, h.TEMPERATURE)

    def largest_error(_: str, results: list[torch.Tensor]) -> tuple[str, float]:
        exact = torch.softmax(inputs[0].double() / t.double()[:, None], -1)
        return "error", (results[0] - exact).abs().max().item()

    runners: dict[str, h.Runner] = {
        "ours": lambda x: specdec_jit.softmax(x, t, enable_pdl=True),
        "torch": lambda x: torch.softmax(x / h.TEMPERATURE, -1, dtype=torch.float32),
        "flashinfer": lambda x: h.flashinfer().softmax(x, t, enable_pdl=True),
        "tokenspeed": lambda x: h.tokenspeed("thirdparty.cuda.flashinfer_softmax").softmax(
            x, t, True
        ),
        "sglang": lambda x: h.sglang("sampling.softmax_jit").softmax(x, t),
    }
    return h.Case(inputs, runners, lambda _: count * (dtype.itemsize + 4), largest_error)


def cases() -> h.Cases:
    shapes = [(rows, h.VOCABULARY, torch.bfloat16) for rows in (1, 8, 64, 320, 1280)]
    shapes += [(64, size, torch.bfloat16) for size in (32000, 50257, 151936, 262144)]
    shapes += [(320, h.VOCABULARY, torch.float32), (1024, 512, torch.float32)]
    for rows, size, dtype in shapes:
        name = f"softmax {rows}x{size} {str(dtype).removeprefix('torch.')}"
        yield name, partial(_case, rows, size, dtype)
