"""What the tests of a whole engine ask of its scheduler."""

import numpy as np
import torch

from specdec_jit._bench import sglang


class Probe(sglang.Probe):
    def use(self, _, variant):
        self.plugin.is_active = variant == "plugin"

    def reseed(self, _):
        torch.manual_seed(0)
        if self.plugin.drafter is not None:
            self.plugin.drafter.random = np.random.default_rng(0)

    def heads(self, _):
        return self.plugin.heads.work()

    def narrow_dtype(self, _):
        return str(self.plugin.narrow_dtype)

    def totals(self, _):
        return self.plugin.counters.totals()._asdict()

    def scales(self, _):
        drafter = self.plugin.drafter
        return drafter and drafter.teacher.tuner.scales.tolist()

    def faults(self, _):
        return self.plugin.faults.tensor.tolist()
