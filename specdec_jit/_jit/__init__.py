"""Compiles, caches and loads tvm-ffi modules. Knows nothing about what is in them."""
