"""Every private name of a dependency that we use, and what happens when one is gone."""

import pkgutil
from typing import Any


def optional(path: str) -> Any:
    """What `module:name` names, or None. For what only makes us faster."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None
