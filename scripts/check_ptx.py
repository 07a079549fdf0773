#!/usr/bin/env python3
"""Assembles the committed PTX and fails on what would silently cost speed or fail to load.

Usage: check_ptx.py FOLDER_WITH_PTXAS_AND_NVDISASM [PTX_FILE ...]
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

COMMITTED = Path(__file__).parent.parent / "runtime/cuda/ptx"
LOCAL_ACCESS = re.compile(r"\b(LDL|STL)\b")
MATRIX_INSTRUCTION = re.compile(r"\bHG?MMA\b")


def main_loop(sass: list[str]) -> list[str]:
    """The shortest loop round a GEMM's matrix instructions, or the whole of any other kernel."""
    matrix = [at for at, line in enumerate(sass) if MATRIX_INSTRUCTION.search(line)]
    if not matrix:
        return sass
    labels = {line.rstrip(":"): at for at, line in enumerate(sass) if line.startswith(".L_")}
    loops = [
        (labels[branch[1]], at)
        for at, line in enumerate(sass)
        if (branch := re.search(r"BRA.*`\((\.L_\w+)\)", line)) and labels[branch[1]] < matrix[0] and at > matrix[-1]
    ]
    start, end = min(loops, key=lambda loop: loop[1] - loop[0], default=(0, len(sass)))
    return sass[start:end]


def faults(tools: Path, ptx: Path) -> list[str]:
    """Prints each kernel's resources and returns what is wrong."""
    text = ptx.read_text()
    found = [f"unresolved symbol: {line}" for line in text.splitlines() if line.startswith(".extern .func")]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        command = [str(tools / "ptxas"), "-v", f"-arch={ptx.stem}", str(ptx), "-o", cubin.name]
        assembled = subprocess.run(command, capture_output=True, text=True, check=False)
        if assembled.returncode != 0:
            return [*found, assembled.stderr]
        listing = subprocess.check_output([str(tools / "nvdisasm"), "-c", cubin.name], text=True)
    found += [line for line in assembled.stderr.splitlines() if re.search(r"serialized|warning|Performance Loss", line)]

    registers = dict(re.findall(r"entry function '(\w+)'.*?Used (\d+) registers", assembled.stderr, re.DOTALL))
    kernels = re.split(r"^\.text\.(\w+):$", listing, flags=re.MULTILINE)[1:]
    if len(kernels) != 2 * text.count(".visible .entry"):
        found.append(f"{ptx.name}: the disassembly does not list every kernel")
    for name, body in sorted(zip(kernels[::2], kernels[1::2], strict=True)):
        sass = body.splitlines()
        spills = sum(1 for line in main_loop(sass) if LOCAL_ACCESS.search(line))
        everywhere = len(LOCAL_ACCESS.findall(body))
        print(f"{name:32} {registers[name]:>3} registers {len(sass):>6} lines {everywhere:>3} spills")
        products = [at for at, line in enumerate(sass) if "HGMMA" in line]
        if products and any("R2UR" in line for line in sass[products[0] : products[-1]]):
            found.append(f"{name}: its descriptors are not in uniform registers")
        if spills:
            found.append(f"{name}: {spills} accesses to local memory in its main loop")
    return found


def main() -> int:
    files = [Path(name) for name in sys.argv[2:]] or sorted(COMMITTED.glob("*.ptx"))
    found = [fault for ptx in files for fault in faults(Path(sys.argv[1]), ptx)]
    for fault in found:
        print(f"error: {fault}", file=sys.stderr)
    return 1 if found or not files else 0


if __name__ == "__main__":
    sys.exit(main())
