"""The SGLang plugin.

`port` is all that it knows of SGLang. `hooks` registers it, and switches it on in each scheduler,
on an untested release after a `trial`. `accepts` stands in for the functions that accept drafts,
and makes a `step` of each call. `edits` moves penalties and grammars from SGLang's own stages into
that step's launch.
"""
