"""The hybrid model in plain PyTorch, for `sdm_ops.models`, vLLM, the demo and the bench."""
