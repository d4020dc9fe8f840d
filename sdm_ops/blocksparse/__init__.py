"""Internal: block-sparse matrix products and softmax."""

__all__: list[str] = []
