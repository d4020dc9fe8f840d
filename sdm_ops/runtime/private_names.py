"""Binds private names of other libraries, so that a missing one breaks only what needs it."""

import importlib
import pkgutil
from typing import Any, NoReturn

TESTED_RELEASES = {"torch": "2.11 to 2.13", "transformers": "5.17 to 5.27"}


def unsupported_release(library: str, cause: object) -> RuntimeError:
    return RuntimeError(
        f"sdm_ops {importlib.import_module('sdm_ops').__version__} cannot do this with {library} "
        f"{importlib.import_module(library).__version__}: {cause}. It is tested with {library} "
        f"{TESTED_RELEASES[library]}."
    )


class Missing:
    """Stands for something that the installed release lacks, and raises when it is used."""

    def __init__(self, library: str, cause: Exception) -> None:
        self.library, self.cause = library, cause

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise unsupported_release(self.library, self.cause) from self.cause

    __call__ = __rand__ = refuse

    def __mro_entries__(self, _: Any) -> tuple[type]:
        """A class may derive from it, and then cannot be used."""
        return (type("Unavailable", (), {"__init__": self.refuse, "apply": self.refuse}),)


def bind(path: str, library: str = "torch") -> Any:
    """What `path` names, as in "package.module:name". Its import may depend on `library`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as cause:
        return Missing(library, cause)
