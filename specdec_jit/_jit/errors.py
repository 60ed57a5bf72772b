"""The one exception of the build system."""


class BuildError(RuntimeError):
    """A kernel could be neither found in the cache nor compiled. The message has the remedy."""
