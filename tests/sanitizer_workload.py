"""Runs every kernel, kind of tile and kind of schedule once, for compute-sanitizer to watch."""

import torch

from helpers import NAN, chains, each_tensor, schedule
from specdec_jit import softmax, verify_chain

torch.manual_seed(0)
for size, dtype in [
    (5, torch.float32),
    (5003, torch.bfloat16),
    (9000, torch.float16),
    (135000, torch.bfloat16),
]:
    for sampled in (False, True):
        arguments = chains(3, 2, size, dtype, sampled) | {"temperature": torch.tensor([1, 0, 0.7])}
        arguments["target_logits"][2, 1, 3], arguments["draft_tokens"][1, 1] = NAN, size
        arguments = each_tensor(arguments, torch.Tensor.cuda)
        for shape in [(0, 0, 0), (1, 3, 1), (1, 8, 3), (3, 2, 1), (16, 2, 2)]:
            with schedule("verify", *shape), schedule("softmax", *shape):
                verify_chain(**arguments, enable_pdl=True)
                softmax(arguments["target_logits"][:, 0], arguments["temperature"], True)
torch.cuda.synchronize()
print("finished")
