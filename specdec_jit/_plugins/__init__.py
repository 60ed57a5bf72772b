"""Replaces the sampler inside serving engines. Only `_specdec_jit_plugins` imports these.

Each engine has a package. `engine` and `faults` have what those share.
"""
