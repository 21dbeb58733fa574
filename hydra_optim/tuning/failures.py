"""What an objective's error says of its cause. A record keeps only the text of an error."""

import builtins
import re

from hydra_optim.config.errors import first_line

_NEVER_THE_VALUES = (OSError, MemoryError, EOFError, ImportError, SyntaxError, NotImplementedError)
# torch reports most of these as a RuntimeError. NaN can set off a device-side assert.
_MACHINE = re.compile(
    r"out ?of ?memory|not enough memory|(can't|cannot|unable to|failed to) allocate|bad_alloc"
    r"|resource_?exhausted|no space left|quota exceeded|PytorchStreamWriter|unexpected pos \d"
    r"|(CUDA|HIP) (driver )?error(?!: device-side assert)|CU(BLAS|DNN)_STATUS|\bNCCL"
    r"|DataLoader (worker \(pid|timed out)|connection (reset|closed|refused)"
    r"|^(BrokenProcessPool|TerminatedWorkerError|Dist(Backend|Network|Store)Error):",
    re.IGNORECASE,
)
_DIVERGENCE = re.compile(
    r"^(FloatingPointError|_?LinAlgError):|overflow|diverg|explod|finit[ey]|\b(is)?(nan|inf)s?\b",
    re.IGNORECASE,
)


def as_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def is_outage(error: BaseException) -> bool:
    """Whether the machine or the installation failed, which says nothing of the values tried."""
    waiting, seen = [error], set()
    while waiting:
        if id(each := waiting.pop()) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, _NEVER_THE_VALUES) or tells_of_outage(as_text(each)):
            return True
        # Not `__context__`: a run may well diverge in the handler of a missing file.
        waiting += [each.__cause__] if each.__cause__ else []
        waiting += each.exceptions if isinstance(each, BaseExceptionGroup) else ()
    return False


def tells_of_outage(text: str) -> bool:
    cls = getattr(builtins, text.partition(":")[0], None)
    is_listed = isinstance(cls, type) and issubclass(cls, _NEVER_THE_VALUES)
    return is_listed or bool(_MACHINE.search(text))


def tells_of_divergence(text: str) -> bool:
    return bool(_DIVERGENCE.search(text))
