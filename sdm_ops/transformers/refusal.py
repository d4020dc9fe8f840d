"""The error for a model that asks for more than we can give."""


class Refusal(ValueError, AttributeError):
    """Raised from `__getattr__` too, so `hasattr` must be able to catch it."""
