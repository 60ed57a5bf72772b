"""A step of SGLang's own sampling pipeline and accept functions, on given logits and drafts."""

from types import SimpleNamespace as Fields
from unittest import mock

import msgspec
import numpy as np
import torch
from sglang.srt.constrained.base_grammar_backend import GrammarMask
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.sampling import logit_bias, penalties, sampling_pipeline
from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo, SamplingFacts
from sglang.srt.sampling.sampling_params import TOP_K_ALL
from sglang.srt.sampling.verify_accept import BlockAccept, TreeAccept
from sglang.srt.sampling.verify_rows import VerifyRows
from sglang.srt.speculative import dflash_utils, dflash_worker_v2, eagle_utils
from sglang.srt.speculative.dspark_components import dspark_draft, dspark_verify
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from helpers import links_of, masked

DEFAULTS = {
    "temperature": 1.0,
    "top_k": TOP_K_ALL,
    "top_p": 1.0,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
    "min_new_tokens": 0,
    "stop_token_ids": None,
    "output": (),
    "logit_bias": {},
}
TREES, BLOCKS = (
    ("chain", "tree", "sampled chain"),
    ("dflash", "selector", "dspark", "argmax dspark"),
)
WITH_Q = "sampled chain", "selector", "dspark"


class Grammar:
    @staticmethod
    def apply_vocab_mask(logits, vocab_mask):
        logits.copy_(masked(logits, vocab_mask) if vocab_mask.dtype == torch.int32 else logits)


def penalty_rows(requests, size):
    """The tables go in another order than the batch."""
    pool = penalties.PenaltyStatePool(size, torch.get_default_device())
    tokenizer = Fields(additional_stop_token_ids=None, eos_token_id=None)
    more = {"penalty_index": None, "eos_token_ids": None, "tokenizer": tokenizer}
    admitted = [Fields(sampling_params=own, output_ids=own.output, **more) for own in requests]
    pool.alloc(admitted[::-1])
    pool.reset_history(admitted)
    indices = np.array([-1 if r.penalty_index is None else r.penalty_index for r in admitted])
    return penalties.PenaltyRows.build(pool, torch.tensor(indices), indices)


def sampling_info(settings, size, seeds, has_grammar):
    requests = [Fields(**DEFAULTS | own) for own in settings]
    t, k, p, m = (torch.tensor([vars(r)[name] for r in requests]) for name in [*DEFAULTS][:4])
    biases = [(n, *item) for n, r in enumerate(requests) for item in r.logit_bias.items()]
    info = SamplingBatchInfo(size, str(t.device), t[:, None], p, k.int(), m, seeds)
    info.penalties = penalty_rows(requests, size)
    if biases:
        info.logit_bias = logit_bias.LogitBiasRows(*map(torch.tensor, zip(*biases, strict=True)))
    info.facts = msgspec.structs.replace(
        SamplingFacts.from_top_ks(
            int(k.min()), int(k.max()), need_top_p=bool(p.min() < 1), need_min_p=bool(m.any())
        ),
        penalties=info.penalties is not None,
        logit_bias=bool(biases),
        grammar=has_grammar,
        seeded=seeds is not None,
    )
    return info


class Step:
    """`logits` are [B, N, V], `tokens` [B, N] with the root, and `q` [B, N - 1, V]."""

    def __init__(self, kind, logits, tokens, settings, parents=None, q=None, mask=None, seeds=None):
        self.kind, self.tokens, self.q, self.mask = kind, tokens, q, mask
        self.bounds = Fields(max_top_k=None, uniform_top_k_value=None)
        batch, nodes, size = logits.shape
        self.logits = logits.flatten(0, 1).clone()
        self.output = LogitsProcessorOutput(next_token_logits=self.logits)
        self.info = sampling_info(settings, size, seeds, mask is not None)
        self.batch = Fields(
            reqs=[Fields(sampling_params=Fields(**DEFAULTS | own)) for own in settings],
            device=logits.device,
            forward_mode=ForwardMode.TARGET_VERIFY,
            seq_lens=torch.full((batch,), 9),
            sampling_info=self.info,
            return_logprob=False,
            spec_algorithm=SpeculativeAlgorithm.EAGLE,
        )
        parents = torch.arange(-1, nodes - 1) if parents is None else parents
        children, siblings = (links.repeat(batch, 1) for links in links_of(parents))
        self.drafts = Fields(
            draft_token=tokens.flatten(),
            draft_token_num=nodes,
            max_tree_depth=nodes,
            tree_topk=-1 if kind == "tree" else 1,
            retrieve_index=torch.arange(batch * nodes).view(batch, nodes),
            retrieve_next_token=children,
            retrieve_next_sibling=siblings,
            draft_probs=q,
            positions=None,
            custom_mask=None,
        )
        rows = VerifyRows.tree(self.drafts, full_mask=True)
        rows = rows if kind in TREES else VerifyRows.block(tokens)
        self.step = sampling_pipeline.VerifyStep(batch=self.batch, rows=rows, watermark=None)

    def ask_for_logprobs(self, tops=None, chosen_ids=None):
        self.batch.return_logprob = True
        self.batch.top_logprobs_nums = tops or [0] * len(self.tokens)
        self.batch.token_ids_logprobs = [chosen_ids] + [None] * (len(self.tokens) - 1)
        for request in self.batch.reqs:
            request.return_logprob = True
        return self

    def run_stages(self):
        mask = None if self.mask is None else GrammarMask(Grammar, self.mask.flatten(0, 1))
        with mock.patch.object(sampling_pipeline, "build_verify_grammar_mask", lambda **_: mask):
            self.logits, _ = self.step.adjust(self.output, host_tree=mask, barrier=None)

    def commit(self):
        return self.step.commit(self.accept, logits_output=self.output)

    def run(self, **more):
        """Return the emitted tokens as [B, N], padded with -1."""
        self.run_stages()
        if self.kind in TREES:
            arguments = self.drafts, self.batch, self.output, self.logits, self.info
            tokens, lengths, rows = eagle_utils.eagle_sample(*arguments, watermark=False)
            self.accept = TreeAccept(tokens=tokens, accept_lens=lengths, accept_index=rows)
            assert torch.equal(rows >= 0, self.accept.accept_mask())
            tokens = self.accept.accept_tokens()
        else:
            accepted, bonus, *self.trimmed = self.accept_block(**more)
            assert (accepted.dtype, bonus.dtype) == (torch.int32, torch.int64)
            tokens, lengths = dflash_utils.block_accept_tokens(self.tokens, accepted, bonus)
            self.accept = BlockAccept(tokens, lengths, accepted, bonus, lengths + 9)
        return tokens.where(torch.arange(tokens.shape[1]) < lengths[:, None], -1).long()

    def accept_block(self, is_block=False, cutoff=None):
        common = {"candidates": self.tokens, "sampling_info": self.info}
        drafts, bounds = self.tokens.shape[1] - 1, self.bounds
        if self.kind == "dflash":
            accept = dflash_utils.compute_dflash_sampling_correct_drafts_and_bonus
            return accept(**common, next_token_logits=self.logits, **vars(bounds))
        if self.kind == "selector":
            probs, ids = self.q.topk(int(self.q.count_nonzero(-1).max()))
            return dflash_worker_v2.DFlashWorkerV2._selector_sampling_accept(
                Fields(_block_verification=is_block, _draft_probs_buf=None), **common,
                next_token_logits=self.logits, candidate_ids=ids, q_rows=probs, draft_input=bounds,
                cutoff_verify_lens=cutoff,
            )  # fmt: skip
        block = dspark_draft.DraftBlockResult(
            draft_tokens=self.tokens[:, 1:],
            corrected_logits=None if self.q is None else self.q.log() * 0.5,
            greedy_mask=self.info.top_ks <= 1,
            temperatures=torch.full((len(self.tokens),), 0.5),
            greedy_draft=self.q is None,
        )
        return dspark_verify.accept_draft_tokens(
            **common, target_logits=self.logits, draft_block=block, draft_input=bounds,
            gamma=drafts, verify_num_draft_tokens=drafts + 1, block_verification=is_block,
            cutoff_layout=None if cutoff is None else Fields(verify_lens=cutoff),
        )  # fmt: skip
