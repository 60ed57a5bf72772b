"""What `specdec_jit.distributed` is made of.

A `shard` moves logits between the ranks. A `batch` decides which to move, and verifies them.
"""
