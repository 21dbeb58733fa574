"""Print each floor that pyproject.toml sets for users, as an exact version for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
lists = [project["dependencies"], *(extras[name] for name in extras.keys() - {"test", "lint"})]
for requirement in sorted(each for requirements in lists for each in requirements):
    if floor := re.match(r"([\w-]+)>=([\w.]+)", requirement):
        print(f"{floor[1]}=={floor[2]}")
