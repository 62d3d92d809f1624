"""Writes a constraints file that pins each core dependency to its lowest declared version."""

import sys
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
FLOORS = dict(requirement.split(">=") for requirement in PROJECT["dependencies"])

if __name__ == "__main__":
    Path(sys.argv[1]).write_text("".join(f"{name}=={low}\n" for name, low in FLOORS.items()))
