"""The CUDA sources, as they were when the package was imported.

They are read once, so that an upgrade under a running process cannot mix two versions. Includes are
expanded here, so that the compiler opens no file, and sees exactly the text that keys the cache.
"""

import re
from collections.abc import Mapping
from pathlib import Path

CSRC = Path(__file__).parents[1] / "csrc"
SOURCES = {str(path.relative_to(CSRC)): path.read_text("utf-8") for path in CSRC.rglob("*.cu*")}

_INCLUDE = re.compile(r'#include "(.*)"')
_PLANNED = re.compile(r"(\w+)( = \{?)PLANNED\b")


def expand_includes(path: str, sources: Mapping[str, str] = SOURCES) -> str:
    """One file's text with all that it includes, each once. Errors keep their files and lines."""
    lines: list[str] = []
    seen = set()

    def expand(path: str) -> None:
        seen.add(path)
        lines.append(f'#line 1 "{path}"')
        for number, line in enumerate(sources[path].splitlines(), 1):
            include = _INCLUDE.match(line)
            if include and include[1] not in seen:
                expand(include[1])
                lines.append(f'#line {number + 1} "{path}"')
            else:
                lines.append("" if include or line == "#pragma once" else line)

    expand(path)
    return "\n".join(lines) + "\n"


def configured(source: str, settings: Mapping[str, object]) -> str:
    """Fills in each field of the kernel's `Config` that is written `NAME = PLANNED`.

    The memory's kernels declare no such fields, and take their settings as macros.
    """
    declared = {name for name, _ in _PLANNED.findall(source)}
    if not declared:
        return "".join(f"#define {name} {value}\n" for name, value in settings.items()) + source
    if declared != settings.keys():
        lacking, unknown = sorted(declared - settings.keys()), sorted(settings.keys() - declared)
        raise TypeError(f"sdm_ops: a kernel's Config lacks {lacking}, and has no {unknown}")
    return _PLANNED.sub(lambda field: f"{field[1]}{field[2]}{settings[field[1]]}", source)
