"""Checks the fields that a `Logprobs` adds to a result."""

import numpy
import torch

import oracle
from edits import on_a_copy
from helpers import INF, NAN, each_tensor, fields, masked, setting_of

FILTERS = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}


def check_described(arguments, result):
    """For a chain or tree in batch order whose settings are good."""
    wanted, got = arguments["logprobs"], fields(result)
    arguments = each_tensor(arguments, torch.Tensor.cpu)
    with torch.device("cpu"):
        is_edited = "prompts" in arguments and wanted.of != "raw"
        logits = (on_a_copy(arguments) if is_edited else arguments)["target_logits"].double()
        if (mask := arguments.get("token_bitmask")) is not None:
            logits = masked(logits, mask)
        for request, tokens in enumerate(got["tokens"]):
            nodes = got["nodes"][request] if "nodes" in got else range(len(tokens))
            for column, (token, node) in enumerate(zip(tokens, nodes, strict=True)):
                expected = expected_at(logits[request, node], token, arguments, request)
                own = {name: got[name][request][column] for name in expected.keys() & got.keys()}
                assert not differing_fields(own, expected), (request, column)
    assert ("entropy" in got) == wanted.entropy and {"ranks", "top_ids", "top_logprobs"} < {*got}


def differing_fields(got, expected):
    """Of those in `got`. Only the floats may differ by rounding."""

    def are_same(name):
        if name not in ("logprobs", "top_logprobs", "entropy"):
            return got[name] == expected[name]
        return numpy.allclose(got[name], expected[name], rtol=1e-5, atol=1e-4, equal_nan=True)

    return {name: (got[name], expected[name]) for name in got if not are_same(name)}


def expected_at(row, token, arguments, request):
    wanted = arguments["logprobs"]
    if token < 0 or not row.max().isfinite():
        value = 0.0 if token < 0 else NAN
        lists = {"top_ids": [-1] * wanted.top, "top_logprobs": [-INF] * wanted.top}
        return {"logprobs": value, "ranks": 0, "entropy": value} | lists
    temperature = 0 if wanted.of == "raw" else setting_of(arguments, request, "temperature", 1.0)
    filters = {name: setting_of(arguments, request, name, off) for name, off in FILTERS.items()}
    filters["top_k"] = max(filters["top_k"], 0) if filters["top_k"] < len(row) else 0
    if wanted.of != "sampled" or temperature == 0 or filters == FILTERS:
        return oracle.described(row, token, wanted.top, temperature or 1.0)
    convention = arguments.get("convention", "transformers")
    return oracle.described(row, token, wanted.top, temperature, **filters, convention=convention)
