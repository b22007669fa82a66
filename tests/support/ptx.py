"""Reading PTX for instructions whose results differ between devices, or from a CPU's."""

import linecache
import re
from pathlib import Path

import reprise_kernels

_FLOAT = r"\.(b?f16|f32|f64)(x2)?$"
_FAULTS = {
    "approximate": r"\.approx\b|^div\.full\b|\.tf32\b",
    "flushing": r"\.ftz\b",
    # ptxas may fuse these, unless it is given --fmad=false. It leaves those that name their rounding.
    "free to be fused": r"^(add|sub|mul|mad)" + _FLOAT,
    "not rounded to nearest": r"^(add|sub|mul|fma|div|sqrt|rcp)\.r[zmp]\b",
    "in no fixed order": r"^(atom|red)\.",
}


def _in_this_checkout(path):
    """Triton's cache goes by a kernel's text, so its PTX may name a checkout that has since moved or changed."""
    _, package, within = path.rpartition("/reprise_kernels/")
    return str(Path(reprise_kernels.__file__).parent / within) if package else path


def instructions(ptx):
    """Each opcode, with the line of Python that it was compiled from."""
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]+)"', ptx))
    source = ""
    for line in ptx.splitlines():
        if place := re.match(r"\s*\.loc\s+(\d+)\s+(\d+)", line):
            source = linecache.getline(_in_this_checkout(files[place[1]]), int(place[2])).strip()
        else:
            for opcode in re.findall(r"(?:^|[;{])\s*(?:@!?%?\w+\s+)?([a-z]\w*(?:\.[\w:]+)+)", line.partition("//")[0]):
                yield opcode, source


def inexact(ptx):
    """The faults, as (what is wrong, opcode, source line).

    When LLVM fuses, it leaves an `fma.rn` like any other. So each must come from a line that asks for one.
    """
    found = set()
    for opcode, source in set(instructions(ptx)):
        found |= {(fault, opcode, source) for fault, pattern in _FAULTS.items() if re.search(pattern, opcode)}
        if re.match(r"(fma|mad)\..*f\d\d", opcode) and not re.search(r"\btl\.(fma|dot)\(", source):
            found.add(("fused unasked", opcode, source))
    return found


def loops(ptx):
    """The text of each loop: from a label to a later branch back to it."""
    for branch in re.finditer(r"\bbra(?:\.uni)?\s+(\$\w+);", ptx):
        start = ptx.find(f"\n{branch[1]}:", 0, branch.start())
        if start >= 0:
            yield ptx[start : branch.end()]
