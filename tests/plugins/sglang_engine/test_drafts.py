"""The plugin draws the drafts in SGLang's own draft worker, whose models are tables here."""

import contextlib
import itertools
from types import SimpleNamespace as Fields

import pytest
import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.runtime_context import get_parallel
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.sampling.sampling_params_pool import SamplingParamsPool
from sglang.srt.speculative import eagle_worker_v2
from sglang.srt.speculative.dflash_worker_v2 import DFlashWorkerV2, _DflashDraftSampler
from steps import Step
from test_startup import start

import oracle
from helpers import follows, pack
from specdec_jit._plugins.sglang import hooks

SIZE, DRAFTS = 5, 3


class Server:
    """Each model's logits depend on the last token. Everything else is SGLang's own code."""

    def __init__(self, plugin, device, target, drafter, slots=3001, hot=None, algorithm="EAGLE"):
        self.plugin, self.target, self.drafter = plugin, target, drafter
        self.pool = SamplingParamsPool(slots, SIZE, torch.get_default_device())
        self.worker = self._blocks() if algorithm == "DFLASH" else self._chains(slots, hot)
        runner = Fields(device=device, model=torch.nn.Module(), sampling_params_pool=self.pool)
        outer = Fields(draft_worker=self.worker, _post_verify_graphs=None)
        self.kind = "dflash" if algorithm == "DFLASH" else "chain"
        scheduler = start(
            *(device, self.kind, algorithm),
            tp_worker=Fields(model_runner=runner, random_seed=0),
            model_config=Fields(vocab_size=SIZE),
            draft_worker=self.worker if algorithm == "DFLASH" else outer,
            init_all_cuda_graphs=lambda: None,
        )
        scheduler.init_all_cuda_graphs()

    def _chains(self, slots, hot):
        own = object.__new__(eagle_worker_v2.EagleDraftWorker)
        own.draft_runner = Fields(
            forward=lambda batch: Fields(
                logits_output=LogitsProcessorOutput(self.drafter[batch.input_ids])
            ),
            model=torch.nn.Module(),
            canary_manager=None,
            model_config=Fields(model_is_mrope=False),
        )
        vars(own).update(
            **{"topk": 1, "speculative_num_steps": DRAFTS, "hot_token_id": hot},
            **{"device": torch.get_default_device(), "draft_probs_need_vocab_scatter": False},
            **{"index_share_for_mtp_iteration": False, "seed_dsa_topk_from_draft_extend": False},
            _topk1_parents_prealloc=torch.zeros(slots, DRAFTS),
            _topk1_score_indices_prealloc=torch.zeros(slots, DRAFTS),
            draft_attn_backend=Fields(attn_backends=[None] * DRAFTS),
            cuda_graph_runner_for_draft_extend=None,
        )
        return own

    def _blocks(self):
        """Its hidden states are the logits, and its head is the identity."""
        sampler = _DflashDraftSampler(
            weight=torch.eye(SIZE),
            block_size=DRAFTS + 1,
            num_org=SIZE,
            org_vocab_start=0,
            max_bs=3000,
        )

        def forward(batch):
            sampler(
                self.drafter[batch.input_ids].repeat_interleave(DRAFTS + 1, 0),
                None,
                batch.req_pool_indices,
            )
            return Fields(can_run_graph=True)

        def step(batch):
            own.draft_model_runner.forward(batch)
            return sampler.out[: len(batch.input_ids) * DRAFTS].view(-1, DRAFTS)

        own = object.__new__(DFlashWorkerV2)
        vars(own).update(
            dict.fromkeys(["selector", "lilicorr", "corrector", "_is_domino"]),
            **{"block_size": DRAFTS + 1, "device": torch.get_default_device()},
            **{"draft_model_runner": Fields(forward=forward), "forward_batch_generation": step},
        )
        return own

    def generate(self, settings, steps, allowed=None, arrive=False):
        """With `arrive`, every other request was prefilled on another server."""
        count, slots = len(settings), torch.randperm(len(self.pool.top_ks_host) - 1) + 1
        slots, requests = slots[:count], []
        for slot, own in zip(slots.tolist(), settings, strict=True):
            (params := SamplingParams(**own)).normalize(None)
            more = {"penalty_index": None, "logit_bias_entries": None, "filler_seed": 0}
            kv = Fields(req_pool_idx=slot)
            requests.append(Fields(sampling_params=params, output_ids=[], kv=kv, **more))
        self.pool.admit(requests)
        rows = self.pool.gather(slots, slots.cpu())
        batch = Fields(
            **{"req_pool_indices": slots, "req_pool_indices_cpu": slots.cpu()},
            **{"forward_mode": ForwardMode.DECODE, "sampling_info": rows, "batch_size": count},
            **{"seq_lens": torch.full((count,), 9), "input_ids": torch.zeros(count).long()},
            **{"draft_step_fold": None, "mm_input_embeds": None, "return_logprob": False},
            out_cache_loc=torch.zeros(count * DRAFTS),
        )
        texts = [[] for _ in settings]
        if self.kind == "chain":
            batch.spec_info = self.worker._run_draft_extend_for_prefill(batch)
        if arrive:
            self.pool.write(requests[::2])
            batch.spec_info.topk_index[::2] = 2
        for _ in range(steps):
            roots = batch.input_ids
            draft = (
                self.worker.draft if self.kind == "chain" else self.worker.forward_batch_generation
            )
            chains = torch.cat([roots[:, None], draft(batch)], 1)
            mask = None if allowed is None else pack(allowed.expand(*chains.shape, -1))
            own = [{"top_k": r.sampling_params.top_k} for r in requests]
            own = [
                a | b | {"output": text} for a, b, text in zip(settings, own, texts, strict=True)
            ]
            own = [a | {"temperature": a.get("temperature") or 1.0} for a in own]
            seeds = [a.pop("sampling_seed", 0) for a in own]
            step = Step(
                self.kind,
                self.target[chains],
                chains,
                own,
                mask=mask,
                seeds=torch.tensor(seeds) if any(seeds) else None,
            )
            step.batch.seq_lens = batch.seq_lens
            tokens = step.run()
            self.plugin.commit(lambda _: None, step.step)
            if rows.penalties is not None:
                rows.penalties.commit(tokens, accept_mask=tokens >= 0)
            for text, new in zip(texts, tokens.tolist(), strict=True):
                text += [token for token in new if token >= 0]
            batch.input_ids = torch.tensor([text[-1] for text in texts])
            batch.seq_lens = batch.seq_lens + (tokens >= 0).sum(1)
            if self.kind == "chain":
                result = Fields(new_seq_lens=batch.seq_lens, next_draft_input=batch.spec_info)
                self.worker._draft_extend_for_decode(batch, result)
        assert self.plugin.faults.tensor.tolist() == [0, 0]
        for request in requests:
            self.pool.release(request)
        return texts


@pytest.fixture
def serve(plugin, server, hopper, monkeypatch):
    """SGLang's loop over the drafts is its own. The passes around it are cut down to the argmax."""

    def _run_draft_extend_for_prefill(self, batch):
        logits = self.draft_runner.forward(batch).logits_output.next_token_logits
        best = logits.argmax(-1, keepdim=True)
        return Fields(topk_index=best, topk_p=torch.ones(best.shape), hidden_states=None)

    def _draft_extend_for_decode(self, batch, batch_result):
        vars(batch_result.next_draft_input).update(vars(_run_draft_extend_for_prefill(self, batch)))

    def draft(self, batch):
        own = Fields(**vars(batch), positions=batch.seq_lens.clone())
        tokens = self.draft_forward(own, greedy=False)[2]
        assert torch.equal(own.positions, batch.seq_lens + DRAFTS - 1)
        return tokens

    for method in (_run_draft_extend_for_prefill, _draft_extend_for_decode, draft):
        monkeypatch.setattr(eagle_worker_v2.EagleDraftWorker, method.__name__, method)
    monkeypatch.setattr(eagle_worker_v2, "_is_cuda", True)
    monkeypatch.setattr(
        eagle_worker_v2, "forward_context", lambda *_, **__: contextlib.nullcontext()
    )
    monkeypatch.setattr(plugin, "drafter", None)
    monkeypatch.setattr(hooks.SGLANG, "is_tested", lambda: True)
    monkeypatch.setattr(hooks.trial, "compare", lambda *_: None)
    with get_parallel().override(pp_size=1, dp_rank=None):
        yield lambda *models, **options: Server(plugin, hopper, *models, **options)


def law_of(target, penalty, allowed):
    chances = []
    for text in itertools.product(range(SIZE), repeat=3):
        rows = target[[0, *text[:2]]].masked_fill(~allowed, -torch.inf)
        for n in range(3):
            rows[n, list(set(text[:n]))] -= penalty
        chances.append(oracle.law(rows, 0.8, top_p=0.95)[range(3), text].prod())
    return torch.stack(chances)


@pytest.mark.parametrize("kind", ["EAGLE", "DFLASH", "reduced", "arrivals", "later release"])
def test_the_text_follows_the_target_while_the_drafts_are_tuned(kind, serve, messages, monkeypatch):
    target, allowed = torch.randn(SIZE, SIZE), torch.arange(SIZE) != 1
    hot = torch.tensor([4, 0, 2, 1]) if kind == "reduced" else None
    drafter = (target + torch.randn(SIZE, SIZE) / 3)[:, slice(None) if hot is None else hot] / 3
    monkeypatch.setattr(hooks.SGLANG, "is_tested", lambda: kind != "later release")
    own = serve(target, drafter, hot=hot, algorithm="DFLASH" if kind == "DFLASH" else "EAGLE")
    assert messages()[0].endswith("it draws, tunes and verifies drafts.")
    settings = [{"temperature": 0.8, "top_p": 0.95, "presence_penalty": 0.7}] * 3000
    own.generate(settings[:64], 1, allowed)
    assert own.plugin.drafter.teacher.tuner._tunings[0, 1:].any()
    texts = own.generate(settings, 3, allowed, arrive=kind == "arrivals")
    outcomes = torch.tensor([(text[0] * SIZE + text[1]) * SIZE + text[2] for text in texts])
    assert follows(outcomes, law_of(target, 0.7, allowed))
    assert not follows(outcomes, law_of(target, 0.35, allowed))


def test_drafts_follow_each_requests_settings_and_penalties(serve):
    """A drafter that is the target has all its drafts stand, which the argmax would not."""
    target = torch.randn(SIZE, SIZE)
    settings = [
        {"temperature": 0.0},
        {"temperature": 0.0, "frequency_penalty": 1.0},
        {"temperature": 1.5, "top_k": 3, "repetition_penalty": 1.5},
        {"top_p": 0.8, "presence_penalty": 2.0},
    ]
    own = serve(target, target, slots=50)
    for batch in (settings * 8, settings[:1], settings[::-1] * 12):
        assert set(map(len, own.generate(batch, 3))) == {3 * (DRAFTS + 1)}


def test_a_seeded_text_is_the_one_of_sglangs_own_drafts(serve, server, monkeypatch):
    server(enable_deterministic_inference=True)
    target, settings = torch.randn(SIZE, SIZE), [{"sampling_seed": n} for n in range(1, 21)]
    good = serve(target, target, slots=50).generate(settings, 3)
    poor = serve(target, -target, slots=50).generate(settings[::-1], 12)[::-1]
    assert [own[:12] for own in poor] == good


@pytest.mark.parametrize(
    "option",
    [{"speculative_use_rejection_sampling": True}, {"speculative_accept_threshold_acc": 0.5}, {}],
    ids=lambda option: next(iter(option), "keep=0"),
)
def test_sglang_may_keep_its_own_drafts(option, serve, server, messages, monkeypatch):
    monkeypatch.setenv("SPECDEC_JIT_DRAFT_KEEP", "" if option else "0")
    server(**option)
    own = serve(*torch.randn(2, SIZE, SIZE))
    assert "draft" not in vars(own.worker) and messages()[0].endswith("it verifies drafts.")
