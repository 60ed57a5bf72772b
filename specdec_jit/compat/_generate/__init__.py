"""The decoding loops behind `compat.transformers`. `route` chooses one for a `call`.

In `loop`, each `text` advances at its own speed. One of the `drafters` extends it, for as long as
`lengths` finds that worth it, and the `decoder` has the target's `model` judge the drafts.
`config`, `edits` and `grammar` hand transformers' processors to the kernels.

`lockstep` serves what that loop cannot. It emits one column at a time, as plain `generate` does,
from a `chain` of passes that run ahead on the drafts.
"""
