"""The vLLM plugin.

`port` is all that it knows of vLLM. `hooks` attaches it to a worker, on an untested release after a
`trial`. `sampler` then stands in for vLLM's samplers. A `step` takes each request's settings and
route from `slots`, and hands a `part` of the batch to vLLM's own code where it has to.
"""
