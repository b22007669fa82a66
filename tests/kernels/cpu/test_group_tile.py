"""The integer tile's machine code, for processors that may not be at hand. `tests/long/other_cpus.py` runs it."""

import re

import llvmlite.binding as llvm
import pytest
from llvmlite import ir

from reprise_kernels.cpu.group_tile import Format, TileArguments, emit_tiles

X86, X86_SPILL = "x86_64-linux-gnu", r"mm.*\(%rsp\)|\(%rsp\).*mm"


def assembly(features, triple, processor):
    kinds = dict.fromkeys(TileArguments._fields, ir.IntType(64))
    kinds |= dict.fromkeys(("out", "strips", "x_scales", "row_scales"), ir.FloatType().as_pointer())
    kinds |= dict.fromkeys(("codes", "scales", "zeros", "ahead"), ir.IntType(8).as_pointer())
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), list(kinds.values())), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_tiles(builder, features, Format.INT8, TileArguments(*function.args))
    builder.ret_void()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(processor, opt=3)
    module = llvm.parse_assembly(str(function.module))
    module.triple, module.data_layout = triple, str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_assembly(module)


@pytest.mark.parametrize(
    ("features", "triple", "processor", "instruction", "count", "spill"),
    [
        ("+avx2,+avx512bw,+avx512vnni", X86, "icelake-server", r"vpdpwssd\s.*%zmm", 8 * 24, X86_SPILL),
        ("+avx2,+avx512bw", X86, "skylake-avx512", r"vpmaddwd\s.*%zmm", 8 * 24, X86_SPILL),
        ("+avx2,+avxvnni", X86, "alderlake", r"vpdpwssd\s.*%ymm", 8 * 12, X86_SPILL),
        ("+avx2", X86, "haswell", r"vpmaddwd\s.*%ymm", 8 * 12, X86_SPILL),
        ("+neon", "aarch64-linux-gnu", "neoverse-n1", r"smlal2?\s", 16 * 24, r"\bq\d+, \[sp"),
    ],
)
def test_every_height_multiplies_in_registers_with_the_best_instruction(
    features, triple, processor, instruction, count, spill
):
    if triple == X86 and not llvm.get_process_triple().startswith("x86"):
        pytest.skip("llvmlite assembles only its own processor's instructions")
    blocks = re.split(r"^\.LBB\w+:|\tj\w+\t.*|\tb\.\w+\t.*", assembly(features, triple, processor), flags=re.MULTILINE)
    loops = [block for block in blocks if re.search(instruction, block)]
    assert max(len(re.findall(instruction, loop)) for loop in loops) == count
    assert not any(re.search(spill, loop) for loop in loops)
