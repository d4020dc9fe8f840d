"""The models of the comparison, and the one recipe that trains them all."""

from typing import Any, NamedTuple


class Vocabulary(NamedTuple):
    """How many tokens there are of each kind. They are numbered in this order."""

    subwords: int
    keys: int
    values: int

    @property
    def first_key(self) -> int:
        return self.subwords

    @property
    def first_value(self) -> int:
        return self.subwords + self.keys


class Recipe(NamedTuple):
    vocabulary: Vocabulary
    sizes: dict[str, Any]  # the fields that mean the same in a hybrid's config and in Phi-3's
    window: int
    recurrent_layers: list[int]
    memory: dict[str, Any]
    # The feed-forward width that makes up for the larger mixers of a model, by its name.
    narrower: dict[str, int]
    lengths: tuple[int, ...]  # of the documents. Each length has an equal share of a step.
    step_tokens: int
    steps: int
    tuning_steps: int
    learning_rate: float

    def models(self) -> dict[str, dict[str, Any]]:
        """What sets each one's config apart."""
        heads = self.sizes["num_attention_heads"]
        head_size = self.sizes["hidden_size"] // heads
        layer_types = [
            "linear_attention" if index in self.recurrent_layers else "sliding_attention"
            for index in range(self.sizes["num_hidden_layers"])
        ]
        return {
            "window": {},
            "full attention": dict(sliding_window=None),
            "gated delta": dict(
                layer_types=layer_types,
                linear_num_key_heads=heads,
                linear_num_value_heads=heads,
                linear_key_head_dim=head_size,
                linear_value_head_dim=head_size,
                intermediate_size=self.narrower["gated delta"],
            ),
            "memory": dict(
                memory_layers=self.recurrent_layers,
                memory=self.memory,
                intermediate_size=self.narrower["memory"],
            ),
        }

    def conversions(self) -> dict[str, list[int]]:
        """The layers that get a memory when the model with full attention is cut to the window."""
        return {"cut, no memory": [], "cut, with memories": self.recurrent_layers}


RECIPE = Recipe(
    Vocabulary(subwords=4096, keys=1024, values=256),
    sizes=dict(hidden_size=128, intermediate_size=352, num_hidden_layers=4, num_attention_heads=4),
    window=32,
    recurrent_layers=[1, 3],
    memory=dict(
        num_heads=4,
        slots_per_head=1024,
        num_writes=16,
        num_reads=16,
        normalize_readings=True,
        output_gate=True,
    ),
    narrower={"gated delta": 328, "memory": 288},
    lengths=(16, 32, 64, 128, 256, 512, 1024, 2048),
    step_tokens=16384,
    steps=3000,
    tuning_steps=1000,
    learning_rate=1.5e-3,
)
