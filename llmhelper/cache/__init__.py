"""The gateway's cache policy: which request gets which slot, and what is saved, restored and prefilled for it.

Nothing here has a socket, a file, a thread or a clock.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

# `llmhelper.operations` takes and returns types that 0.1.0 kept in this package, so their old imports still work.
_MOVED = {
    "baseline": "diagnose",
    "bodies": "prompts",
    "dialects": "prompts",
    "explaining": "diagnose",
    "habits": "prompts",
    "saves": "snapshots",
    "setup": "engine",
}


class _MovedModule(ModuleType):
    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        name = self.__name__.rpartition(".")[2]
        return getattr(importlib.import_module(f"llmhelper.{_MOVED[name]}.{name}"), attribute)


for _name in _MOVED:
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = _MovedModule(f"{__name__}.{_name}")
