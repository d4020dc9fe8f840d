"""Internal: registers ops, plans their calls, and compiles and launches their kernels.

A call goes from `op`, through `call`, to a `plan`, which `launch` runs. See docs/runtime.md.
"""

__all__: list[str] = []
