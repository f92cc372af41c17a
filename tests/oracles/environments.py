"""Virtual environments for reference implementations, which ovserve itself must not depend on."""

import hashlib
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

STORE = user_cache_path("ovserve") / "oracles"


def environment(name):
    """The Python of an environment built from `NAME.txt` beside this file, on first use."""
    requirements = Path(__file__).with_name(f"{name}.txt")
    wanted = hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()
    folder = STORE / name
    python = folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    stamp = folder / "requirements.sha256"
    STORE.mkdir(parents=True, exist_ok=True)
    with FileLock(STORE / f"{name}.lock"):
        if not stamp.exists() or stamp.read_text() != wanted:
            uv("venv", "--clear", "--python", sys.executable, folder)
            uv("pip", "install", "--python", python, "--requirement", requirements)
            stamp.write_text(wanted)
    return python


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)
