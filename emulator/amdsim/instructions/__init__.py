"""Turn one line of assembly into a function of `Waves`."""

import functools
import re
from collections.abc import Callable

from amdsim.errors import Unsupported
from amdsim.gpus import Gpu
from amdsim.instructions import arithmetic, atomics, casts, lanes, matrix, packed, transfers
from amdsim.syntax import Line
from amdsim.waves import Step

# These concern time, caches or the mode register, none of which is modelled.
_IDLE = re.compile(
    r"s_(nop|delay_alu|clause|wait\w*|sendmsg|setprio|set_inst_prefetch_distance|barrier_signal)"
    r"|s_setreg_imm32_b32|v_nop|buffer_(gl._inv|wbl2|inv|invl2|wbinvl1\w*)|global_(inv|wb)"
)
# The first pattern that matches the start of a name decodes it.
_FAMILIES: tuple[tuple[str, Callable[[Line], Step]], ...] = (
    (r"(s|ds|buffer|global|scratch)_(load|store)", transfers.decode),
    (r"v_(mfma|wmma)", matrix.decode),
    (r"v_pk_", packed.decode),
    (r"v_fma_mix", packed.decode_mixed),
    (r"v_cvt_(scalef32_)?pk_fp8_f32", casts.decode_to_fp8),
    (r"v_cvt_pk_f32_fp8$", casts.decode_from_fp8),
    (r"v_cvt_scalef32", casts.decode_widening),
    (r"v_\w*lane|v_mbcnt|ds_b?permute|ds_swizzle", lanes.decode),
    (r"(buffer|global)_atomic", atomics.decode_global),
    (r"ds_", atomics.decode_lds),
    (r"s_\w+_saveexec", arithmetic.decode_save_exec),
)


@functools.cache
def _family(name: str) -> Callable[[Line], Step]:
    matches = (build for pattern, build in _FAMILIES if re.match(pattern, name))
    return next(matches, arithmetic.decode)


@functools.cache
def decode(text: str, gpu: Gpu) -> Step | None:
    """None for an instruction that changes no value."""
    mnemonic = text.partition(" ")[0]
    if mnemonic == "s_waitcnt" and (found := re.search(r"vmcnt\((\d+)\)", text)):
        return transfers.wait(int(found[1]))
    if _IDLE.fullmatch(mnemonic):
        return None
    lines = [Line(part, gpu) for part in text.split(" :: ")]
    try:
        if len(lines) == 1:
            step = _family(lines[0].name)(lines[0])
        else:
            step = arithmetic.decode_dual(*lines)
        for line in lines:
            line.finish()
    except Unsupported as error:
        raise Unsupported(f"{error}, in `{text}`") from None
    return step
