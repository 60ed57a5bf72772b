"""Makes up a step as SGLang's scheduler and workers would, and calls its own functions on it."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ...core import guard
from . import names
from .server import sampling_group

# SGLang has other names for these settings, and other types for some.
_RENAMED = {"min_tokens": "min_new_tokens", "seed": "sampling_seed"}
_EAGLE = names.SPECULATIVE + "spec_info:SpeculativeAlgorithm.EAGLE"


@contextmanager
def made_up_scheduler(size: int, device: torch.device) -> Iterator[Any]:
    """What `Server` reads of one with EAGLE, default options and one rank. Plugins are loaded."""
    resolve_name("sglang.srt.plugins:load_plugins")()
    context, alone = resolve_name("sglang.srt.runtime_context"), SimpleNamespace(world_size=1)
    with (
        context.get_context().override_server_args(),
        context.get_parallel().override(tp_group=alone, tp_rank=0),
        device,
        torch.compiler.set_stance("force_eager"),
    ):
        yield SimpleNamespace(
            spec_algorithm=resolve_name(_EAGLE),
            tp_worker=SimpleNamespace(
                model_runner=SimpleNamespace(device=device.type, model=torch.nn.Module())
            ),
            draft_worker=SimpleNamespace(),
            model_config=SimpleNamespace(vocab_size=size),
        )


class MadeUp:
    """`logits` are [B, N, V], `tokens` [B, N] with the root, and `draft_logits` [B, N - 1, V].

    The kinds of drafts are those of `Server.kinds_of_drafts`. A tree has four nodes, of which the
    second and the third are siblings.
    """

    def __init__(
        self, kind: str, logits: Tensor, tokens: Tensor, draft_logits: Tensor, trees: guard.Reads
    ) -> None:
        self._kind, self._logits, self._tokens = kind, logits, tokens
        self._draft_logits, self._trees = draft_logits, trees

    def admit(self, settings: list[dict[str, Any]], prompt: list[int], output: list[int]) -> None:
        count, _, size = self._logits.shape
        device, slots = self._logits.device, torch.arange(1, count + 1, device="cpu")
        requests = [_request(own, prompt, output, n + 1) for n, own in enumerate(settings)]
        make_pool = resolve_name(names.SAMPLING + "sampling_params_pool:SamplingParamsPool")
        (pool := make_pool(count + 1, size, device)).admit(requests)
        self._info = info = resolve_name(names.INFO)(vocab_size=size, device=device.type)
        info.set_launch_state(requests, pool.gather(slots.to(device), slots), num_prefill_rows=0)
        self._batch = SimpleNamespace(
            reqs=requests,
            device=device,
            forward_mode=resolve_name("sglang.srt.model_executor.forward_batch_info:ForwardMode")[
                "TARGET_VERIFY"
            ],
            seq_lens=torch.full((count,), len(prompt + output), device=device),
            sampling_info=info,
            return_logprob=False,
            spec_algorithm=resolve_name(_EAGLE),
        )

    def run(self, is_block_rule: bool) -> Tensor:
        """Return the emitted tokens as [B, N], padded with -1. Other ranks take no part."""
        logits, tree = self._logits.flatten(0, 1).clone(), self._tree()
        is_tree = self._info.facts.all_greedy or self._kind in ("tree", "chain", "sampled chain")
        layouts = resolve_name(names.ROWS)
        rows = layouts.tree(tree, full_mask=True) if is_tree else layouts.block(self._tokens)
        step = resolve_name(names.STEP)(batch=self._batch, rows=rows, watermark=None)
        make_output = resolve_name("sglang.srt.layers.logits_processor:LogitsProcessorOutput")
        output = make_output(next_token_logits=logits)
        logits, info = step.adjust(output, host_tree=None, barrier=None)
        if is_tree:
            accept = resolve_name(names.SPECULATIVE + "eagle_utils:eagle_sample")
            with mock.patch.object(sampling_group(), "broadcast", create=True):
                picks, _, path = accept(tree, self._batch, output, logits, info, watermark=False)
            return picks[path.long()].where(path >= 0, -1).long()
        accepted, last, *_ = self._accept_block(logits, is_block_rule)
        depths = torch.arange(self._tokens.shape[1], device=logits.device)
        tokens = self._tokens.roll(-1, 1).where(depths < accepted[:, None], last[:, None])
        return tokens.where(depths <= accepted[:, None], -1)

    def _q(self) -> Tensor:
        return (self._draft_logits / self._info.temperatures[:, None]).softmax(-1)

    def _tree(self) -> Any:
        count, nodes = self._tokens.shape
        links = [[*range(1, nodes), -1], [-1] * nodes]
        if self._kind == "tree":
            links = [[1, 3, -1, -1], [-1, 2, -1, -1]]
        children, siblings = (self._tokens.new_tensor([own] * count) for own in links)
        return self._trees.stand_in(
            draft_token=self._tokens.flatten(),
            draft_token_num=nodes,
            max_tree_depth=nodes,
            tree_topk=-1 if self._kind == "tree" else 1,
            retrieve_index=torch.arange(count * nodes, device=children.device).view(count, nodes),
            retrieve_next_token=children,
            retrieve_next_sibling=siblings,
            draft_probs=self._q() if self._kind == "sampled chain" else None,
            positions=None,
            custom_mask=None,
        )

    def _accept_block(self, logits: Tensor, is_block_rule: bool) -> tuple[Tensor, ...]:
        info, nodes = self._info, self._tokens.shape[1]
        common = {"candidates": self._tokens, "sampling_info": info}
        bounds = SimpleNamespace(max_top_k=None, uniform_top_k_value=None)
        if self._kind == "dflash":
            return resolve_name(names.DFLASH)(**common, next_token_logits=logits)
        if self._kind == "selector":
            probs, ids = self._q().topk(16)
            return resolve_name(names.SELECTOR)(
                SimpleNamespace(_block_verification=is_block_rule, _draft_probs_buf=None),
                **common,
                next_token_logits=logits,
                candidate_ids=ids,
                q_rows=probs,
                draft_input=bounds,
            )
        block = resolve_name(names.BLOCK)(
            draft_tokens=self._tokens[:, 1:],
            corrected_logits=self._draft_logits.contiguous() if self._kind == "dspark" else None,
            greedy_mask=info.top_ks <= 1,
            temperatures=info.temperatures.view(-1),
            greedy_draft=self._kind != "dspark",
        )
        return resolve_name(names.DSPARK)(
            **common,
            target_logits=logits,
            draft_block=block,
            draft_input=bounds,
            gamma=nodes - 1,
            verify_num_draft_tokens=nodes,
            block_verification=is_block_rule,
        )


def _request(settings: dict[str, Any], prompt: list[int], output: list[int], slot: int) -> Any:
    own = {_RENAMED.get(name, name): value for name, value in settings.items()}
    if "logit_bias" in own:
        own["logit_bias"] = {str(token): bias for token, bias in own["logit_bias"].items()}
    (params := resolve_name(names.REQUEST)(**own)).normalize(SimpleNamespace())
    request = resolve_name("sglang.srt.managers.req:Req")(str(slot), "", array("q", prompt), params)
    request.output_ids.extend(output)
    request.kv.req_pool_idx = slot
    request.tokenizer = SimpleNamespace(additional_stop_token_ids=None, eos_token_id=None)
    return request
