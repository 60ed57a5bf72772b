"""Against other libraries' real kernels, where they are installed."""

import pytest
import torch

from helpers import links_of, random_parents
from specdec_jit import parents_from_links, verify_tree

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("nodes", [1, 2, 9, 32, 200])
def test_greedy_trees_equal_sglangs(cuda, nodes):
    sglang = pytest.importorskip("sglang.kernels.ops.speculative.tree")
    batch = 48
    logits, tokens = torch.randn(batch, nodes, 2), torch.randint(2, (batch, nodes))
    with torch.device("cpu"):
        links = torch.stack([links_of(random_parents(nodes)) for _ in range(batch)], 1)
    links, rows = links.cuda().contiguous(), torch.arange(batch * nodes).view(batch, nodes)
    predicts, visited, accepted = (
        torch.full(s, -1).int() for s in ([batch * nodes], rows.shape, [batch])
    )
    sglang.verify_tree_greedy(predicts, visited, accepted, tokens, rows, *links, logits.argmax(-1))

    result = verify_tree(logits, tokens, parents_from_links(*links), temperature=0)
    assert torch.equal(result.num_accepted, accepted)
    assert torch.equal(result.nodes, (visited % nodes).where(visited >= 0, -1))
    assert torch.equal(result.tokens, predicts[visited].where(visited >= 0, -1))
