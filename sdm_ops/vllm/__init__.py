"""The plug-in for vLLM, which docs/vllm.md describes. Programs import nothing from here."""
