"""Searching names with a user's regular expression, which may never finish."""

import json
import re
import subprocess
import sys
from collections.abc import Sequence
from itertools import compress, count

from hydra_optim.config.parsing import mistake

SECONDS = 3.0
_SECONDS_PER_NAME = 1e-4
_SEARCH = """
import json, re, sys
pattern, names = json.load(sys.stdin)
search = re.compile(pattern).search
print([place for place, name in enumerate(names) if search(name)])
"""


def matching(pattern: str, names: Sequence[str], key: str) -> set[int]:
    """The positions of the names in which `re.search` finds the pattern."""
    if not _may_run_on(pattern):
        return set(compress(count(), map(re.compile(pattern).search, names)))
    limit = SECONDS + _SECONDS_PER_NAME * len(names)
    try:
        # `re` has no time limit, and only a process can be stopped from any thread.
        search = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _SEARCH],
            input=json.dumps([pattern, names]).encode(),
            capture_output=True,
            check=True,
            timeout=limit,
        )
    except subprocess.TimeoutExpired:
        fix = (
            f"still searching after {limit:.0f} s, as its repeats can split a name in too many "
            r"ways. Write [\w.]+ for (\w+\.?)+, or use a glob under 'name'."
        )
        raise mistake(key, pattern, fix) from None
    return set(json.loads(search.stdout))


def _may_run_on(pattern: str) -> bool:
    """Backtracking needs a repeated group, or many choices in a row, to take long."""
    repeats, choices = sum(map(pattern.count, "*+{")), sum(map(pattern.count, "?|"))
    return bool(re.search(r"\)[\s#*+{]", pattern)) or repeats > 2 or choices > 6
