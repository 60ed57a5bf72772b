"""`python -m specdec_jit bench`: times an engine without the plugin and with it."""
