"""Colibri: a flight recorder for AI agents.

Public names are imported lazily, so that hooks and worker processes start quickly.
"""

__version__ = "0.2.0"

TYPE_CHECKING = False  # importing `typing` would take a third of a hook's time

if TYPE_CHECKING:
    from colibri.api.public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            from importlib import import_module

            api = import_module("colibri.api.public")
            if name == "__all__" or name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module 'colibri' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__"]
