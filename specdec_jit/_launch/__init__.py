"""The way from a caller's values to a kernel, which knows no op's meaning."""
