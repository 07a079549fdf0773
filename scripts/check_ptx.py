#!/usr/bin/env python3
"""Assembles the committed PTX and fails on what would silently cost speed or fail to load.

Usage: check_ptx.py FOLDER_WITH_PTXAS_AND_NVDISASM [PTX_FILE ...]
"""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

COMMITTED = Path(__file__).parent.parent / "runtime/cuda/ptx"
LOCAL_ACCESS = re.compile(r"\b(LDL|STL)\b")
MATRIX_INSTRUCTION = re.compile(r"\b(HG?|QG)MMA\b")


def main_loops(sass: list[str]) -> list[list[str]]:
    """The innermost loop round each matrix instruction, leaving out any that lies within another of those loops.

    A kernel with no matrix instruction counts as one loop.
    """
    labels = {line.rstrip(":"): at for at, line in enumerate(sass) if line.startswith(".L_")}
    loops = [
        range(labels[branch[1]], at)
        for at, line in enumerate(sass)
        if (branch := re.search(r"BRA.*`\((\.L_\w+)\)", line))
    ]
    whole = range(len(sass))
    shortest = {
        min((loop for loop in loops if at in loop), key=len, default=whole)
        for at, line in enumerate(sass)
        if MATRIX_INSTRUCTION.search(line)
    } or {whole}
    outer = [loop for loop in shortest if not any(other != loop and loop.start in other for other in shortest)]
    return [sass[loop.start : loop.stop] for loop in outer or [whole]]


def modules(ptx: Path) -> dict[str, str]:
    """A kernel's module for each of its targets, made as runtime/cuda/ptx.rs makes them."""
    text = ptx.read_text()
    if "Oldest GPU: sm_80" not in text:
        return {"sm_90a": text}
    portable = "".join(line for line in text.splitlines(keepends=True) if "griddepcontrol" not in line)
    return {"sm_90a": text, "sm_80": portable.replace(".target sm_90a", ".target sm_80")}


def faults(tools: Path, name: str, target: str, text: str) -> list[str]:
    """Prints one module's resources and returns what is wrong with it."""
    found = [f"unresolved symbol: {line}" for line in text.splitlines() if line.startswith(".extern .func")]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, f"{name}.ptx")
        cubin = Path(folder, f"{name}.cubin")
        source.write_text(text)
        command = [str(tools / "ptxas"), "-v", f"-arch={target}", str(source), "-o", str(cubin)]
        assembled = subprocess.run(command, capture_output=True, text=True, check=False)
        if assembled.returncode != 0:
            return [*found, assembled.stderr]
        listing = subprocess.check_output([str(tools / "nvdisasm"), "-c", str(cubin)], text=True)
    found += [line for line in assembled.stderr.splitlines() if re.search(r"serialized|warning|Performance Loss", line)]

    registers = re.search(r"Used (\d+) registers", assembled.stderr)
    sass = listing.partition(f".text.{name}:\n")[2].splitlines()
    if not registers or not sass:
        return [*found, "the disassembly does not list it"]
    everywhere = len(LOCAL_ACCESS.findall(listing))
    print(f"{name:32} {target:7} {registers[1]:>3} registers {len(sass):>6} lines {everywhere:>3} spills")
    for loop in main_loops(sass):
        wgmma = [at for at, line in enumerate(loop) if "GMMA" in line]
        if wgmma and any("R2UR" in line for line in loop[wgmma[0] : wgmma[-1]]):
            found.append("its descriptors are not in uniform registers")
        if spills := sum(1 for line in loop if LOCAL_ACCESS.search(line)):
            found.append(f"{spills} accesses to local memory in a main loop")
    return found


def main() -> int:
    if len(sys.argv) < 2:
        print(__doc__, file=sys.stderr)
        return 2
    tools = Path(sys.argv[1])
    files = [Path(name) for name in sys.argv[2:]] or sorted(COMMITTED.glob("*.ptx"))
    builds = [(ptx.stem, target, text) for ptx in files for target, text in modules(ptx).items()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda build: faults(tools, *build), builds))
    for (name, target, _), found in zip(builds, results, strict=True):
        for fault in found:
            print(f"error: {name} for {target}: {fault}", file=sys.stderr)
    return 1 if any(results) or not files else 0


if __name__ == "__main__":
    sys.exit(main())
