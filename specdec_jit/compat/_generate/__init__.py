"""The decoding loop behind `compat.transformers`."""
