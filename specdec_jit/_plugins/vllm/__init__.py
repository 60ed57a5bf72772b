"""The vLLM plugin.

`hooks` attaches it to a worker that `support` has checked. `sampler` then stands in for vLLM's
samplers. A `step` takes each request's settings and route from `slots`, and hands a `part` of the
batch to vLLM's own code where it has to. `penalties` keeps the histories that its launch needs.
"""

from ..engine import Engine

VLLM = Engine("vLLM", written_for="0.35")
