"""Replaces the sampler inside serving engines. Importing the library never imports these.

Each engine has a package, in which `port` is the only module that reads the engine. `core` has what
those packages share.
"""
