"""The objects that callers pass and get back. Nothing here launches a kernel."""
