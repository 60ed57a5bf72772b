"""The decoding loop behind `compat.transformers`.

`options` checks a call, and `loop` runs it. In each step one of the `drafters` extends the `text`,
for as long as `lengths` finds that worth it, and the `decoder` has the target's `model` judge the
drafts. `config`, `edits` and `grammar` hand transformers' processors to the kernels.
"""
