"""The memory beside its alternatives: `python -m sdm_ops.tools.bench.comparison FILE`, on a GPU.

docs/comparison.md has the method and the results.
"""
