"""Run an example, the tests or the benchmarks, in a virtual environment that this sets up.

python run.py example [FILE]     train the force field
python run.py phonons [FILE]     plot a crystal's phonon bands
python run.py test [OPTION ...]  run the tests; the options go to pytest
python run.py bench [NAME ...]   time the Hessians and the operators beside their peers
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent

# command -> (the extra it needs, its arguments to Python)
COMMANDS = {
    "example": ("examples", [str(ROOT / "examples" / "force_field.py")]),
    "phonons": ("phonons", [str(ROOT / "examples" / "phonons.py")]),
    "test": ("test", ["-m", "pytest", "-q", "-n", "auto", "--dist", "worksteal"]),
    "bench": ("bench", [str(ROOT / "benchmarks" / "headline.py")]),
}


def python_with(extra: str) -> str:
    """The interpreter of an environment that has the project and this extra."""
    home = Path(os.environ.get("PRIM_VENV") or ROOT / ".venv").resolve()
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(home, with_pip=True)
    stamp, wanted = home / f"prim-{extra}.stamp", f"{ROOT}\n{(ROOT / 'pyproject.toml').read_text()}"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing the '{extra}' extra into {home}", flush=True)
        if subprocess.run(
            [python, "-m", "pip", "install", "-q", "-e", f"{ROOT}[{extra}]"]
        ).returncode:
            sys.exit("pip could not install the project.")
        stamp.write_text(wanted)
    return str(python)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"prim needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    extra, arguments = COMMANDS[sys.argv[1]]
    command = [python_with(extra), *arguments, *sys.argv[2:]]
    sys.exit(subprocess.run(command, cwd=ROOT if extra == "test" else None).returncode)
