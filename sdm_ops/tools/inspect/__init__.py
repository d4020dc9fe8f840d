"""`sdm-ops inspect`: describes the kernels that a call would launch, with no GPU."""

import textwrap
from typing import Any

from ...runtime.device import Card
from ..examples import EXAMPLES, Draw
from .kernels import KernelReport, reports
from .plans import plans_of

__all__: list[str] = []

MAX_OPTION = 2**20


def _field(label: str, text: str) -> str:
    return textwrap.fill(text, 100, initial_indent=f"  {label:12}", subsequent_indent=" " * 14)


def describe(report: KernelReport, card: Card) -> str:
    kernel = report.kernel
    times = "1 launch" if report.launches == 1 else f"{report.launches:,} launches"
    shared = f"{report.shared_bytes:,} of {card.shared_bytes:,} bytes"
    fields = [
        ("config", " ".join(f"{name}={value}" for name, value in kernel.config.items())),
        ("threads", str(kernel.threads)),
        ("registers", f"{report.registers}, and {report.spilled_bytes} bytes spilled"),
        ("shared", shared + ": TOO MUCH" * (report.shared_bytes > card.shared_bytes)),
        *(("warning", warning) for warning in report.warnings),
    ]
    products = report.find_products()
    for product in products:
        fields += [("product", f"{product.instruction} ({product.opcode})"), ("  at", product.site)]
        operands = {"  A": product.A, "  B": product.B, "  result": product.D}
        fields += [(label, ", ".join(filter(None, x))) for label, x in operands.items()]
        fields.append(("  loaded by", " ".join(product.loads)))
    if not products:
        fields.append(("product", "no matrix instruction"))
    lines = (_field(label, text) for label, text in fields if text)
    return "\n".join([f"{kernel.name} ({report.language}, {times})", *lines])


def run(op: str, card: Card, options: dict[str, Any], show_plans: bool = False) -> bool:
    """Prints each kernel, or each plan. Returns whether all of the kernels fit."""
    plans = plans_of(lambda: EXAMPLES[op].run(Draw("meta"), **options), card)
    launches = (launch for _, plan in plans for launch in plan.launches())
    kernels = [] if show_plans else reports(launches, card)
    given = " ".join(f"{name}={value}" for name, value in options.items() if value is not None)
    print(f"{op} on sm_{card.capability} with {card.sms} SMs: {given.replace('torch.', '')}")
    for name, plan in plans if show_plans else ():
        print(f"\n{name}\n{textwrap.indent(str(plan), '  ')}")
    for report in kernels:
        print("\n" + describe(report, card), flush=True)
    return all(report.shared_bytes <= card.shared_bytes for report in kernels)
