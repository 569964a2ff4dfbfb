"""The benchmarks of docs/divergence.md."""
