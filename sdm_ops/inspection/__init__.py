"""`sdm-ops inspect`: describes the kernels that a call would launch, with no GPU."""

import textwrap
from typing import Any

from ..runtime.cuda import Card
from .calls import CALLS
from .record import Kernel, record

__all__: list[str] = []

# With the SMs of an A100, an L40S, an H100, a B200 and an RTX 5090.
CARDS = {
    f"sm_{capability}": Card(capability, sms, shared_kib * 1024)
    for capability, sms, shared_kib in (
        (80, 108, 163),
        (89, 142, 99),
        (90, 132, 227),
        (100, 148, 227),
        (120, 170, 99),
    )
}
MAX_OPTION = 2**20


def _field(label: str, text: str) -> str:
    return textwrap.fill(text, 100, initial_indent=f"  {label:12}", subsequent_indent=" " * 14)


def describe(kernel: Kernel, card: Card) -> str:
    times = "1 launch" if kernel.launches == 1 else f"{kernel.launches:,} launches"
    shared = f"{kernel.shared_bytes:,} of {card.shared_bytes:,} bytes"
    fields = [
        ("config", " ".join(f"{name}={value}" for name, value in kernel.config.items())),
        ("threads", str(kernel.threads)),
        ("registers", f"{kernel.registers}, and {kernel.spilled_bytes} bytes spilled"),
        ("shared", shared + ": TOO MUCH" * (kernel.shared_bytes > card.shared_bytes)),
        *(("warning", warning) for warning in kernel.warnings),
    ]
    products = kernel.find_products()
    for product in products:
        fields += [("product", f"{product.instruction} ({product.opcode})"), ("  at", product.site)]
        operands = {"  A": product.A, "  B": product.B, "  result": product.D}
        fields += [(label, ", ".join(filter(None, x))) for label, x in operands.items()]
        fields.append(("  loaded by", " ".join(product.loads)))
    fields.append(("product", "" if products else "no matrix instruction"))
    lines = (_field(label, text) for label, text in fields if text)
    return "\n".join([f"{kernel.name} ({kernel.language}, {times})", *lines])


def run(op: str, card: Card, options: dict[str, Any]) -> bool:
    """Prints each kernel. Returns whether all of them fit."""
    kernels = record(card, lambda: CALLS[op](**options))
    given = " ".join(f"{name}={value}" for name, value in options.items() if value is not None)
    print(f"{op} on sm_{card.capability} with {card.sms} SMs: {given.replace('torch.', '')}")
    for kernel in kernels:
        print("\n" + describe(kernel, card), flush=True)
    return all(kernel.shared_bytes <= card.shared_bytes for kernel in kernels)
