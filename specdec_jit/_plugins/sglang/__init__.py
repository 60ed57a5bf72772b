"""The SGLang plugin.

`hooks` registers it, once `support` has checked this SGLang. `accepts` stands in for the functions
that accept drafts, and each of those makes a `step`. `edits` moves penalties and grammars from
SGLang's own stages into that step's launch.
"""

from ..engine import Engine

SGLANG = Engine("SGLang", written_for="1.0.1")
