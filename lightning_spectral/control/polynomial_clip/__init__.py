"""The clip between proofs, from matrix products alone: fixed shapes and no host reads, so a CUDA graph can hold it."""
