"""Hugging Face models on these ops. `sdm_ops.transformers` is the public name."""
