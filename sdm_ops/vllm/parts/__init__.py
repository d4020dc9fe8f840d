"""The model, attention and FP8 layers for vLLM. Each is imported only once a user chooses it."""

from ..release import require_tested

require_tested()
