"""Print the package's requirements, and those of some extras, pinned to their lower bounds."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [each for name in sys.argv[1:] for each in project["optional-dependencies"][name]]
for requirement in dict.fromkeys([*project["dependencies"], *extras]):
    if not (bound := re.match(r"([^<>=;]+)>=([^,;]+)", requirement)):
        sys.exit(f"{requirement} has no lower bound")
    print(f"{bound[1]}=={bound[2]}")
