"""Compiles the plans of every example's variants, which reach every kernel, for one architecture.

Run as `python -m tests.compile_all sm_90`: Triton cannot both compile and interpret in one
process. Prints one JSON record for each kernel. `--quick` leaves out the examples' other sizes, and
`--few` builds only the first two forms of each kernel.
"""

import collections
import functools
import json
import sys

from sdm_ops.runtime.device import KNOWN_CARDS
from sdm_ops.tools.examples import EXAMPLES, Draw
from sdm_ops.tools.inspect.kernels import reports
from sdm_ops.tools.inspect.plans import plans_of


def plans(example, card, quick):
    for options in [*example.variants, *([] if quick else example.other_sizes)]:
        try:
            planned = plans_of(functools.partial(example.run, Draw("meta"), **options), card)
        except NotImplementedError:
            assert not card.has_fp8
            continue
        yield from (plan for _, plan in planned)


def main(arch, quick, few):
    card, forms = KNOWN_CARDS[arch], collections.defaultdict(set)

    def is_wanted(launch):
        built = forms[launch.kernel.name]
        if not few or len(built) < 2:
            built.add(launch.kernel)
        return launch.kernel in built

    for example in EXAMPLES.values():
        launches = (launch for plan in plans(example, card, quick) for launch in plan.launches())
        for report in reports(filter(is_wanted, launches), card):
            kernel = report.kernel
            facts = report._asdict() | {"op": example.op, "language": report.language}
            facts |= {"name": kernel.name, "config": kernel.config, "threads": kernel.threads}
            del facts["kernel"], facts["binary"]
            if report.language == "Triton" or example.op == "fp8_gemm":
                facts["matrix"] = sorted({p.instruction for p in report.find_products()})
            print(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1], "--quick" in sys.argv, "--few" in sys.argv)
