"""maturin's build backend, with the `runtime` command added to the wheel.

maturin builds either an extension module or an executable. The command starts itself again for each rank, so it must be
a real executable and not a script.
"""

import functools
import json
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import maturin

# Each of maturin's hooks fails if the wheel's data folder does not exist.
_SCRIPTS = Path(maturin.get_config()["data"]) / "scripts"
_SCRIPTS.mkdir(parents=True, exist_ok=True)


def _build_command() -> None:
    # With both packages selected, their dependencies get the features that maturin's build needs, and compile once.
    packages = ["--package", "warpweave", "--package", "warpweave-python"]
    cargo = ["cargo", "build", "--release", "--locked", *packages, "--bin", "runtime"]
    messages = subprocess.check_output([*cargo, "--message-format", "json-render-diagnostics"], text=True)
    [executable] = filter(None, (json.loads(line).get("executable") for line in messages.splitlines()))
    subprocess.check_call(["install", "--strip", executable, _SCRIPTS])


def _with_command(build: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(build)
    def hook(*arguments: Any, **keywords: Any) -> str:
        _build_command()
        return build(*arguments, **keywords)

    return hook


build_wheel = _with_command(maturin.build_wheel)
build_editable = _with_command(maturin.build_editable)
build_sdist = maturin.build_sdist
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel
