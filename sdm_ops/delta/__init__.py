"""The dense gated delta rule, its short convolution, and the layer that is made of them."""

__all__: list[str] = []
