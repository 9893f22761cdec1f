"""Split a line of assembly into its name, operands and modifiers."""

import functools
import re
from collections.abc import Sequence

from amdsim.errors import Unsupported
from amdsim.gpus import Gpu

# Encodings and generations spell one operation in several ways. These rewrite them to one.
_SPELLINGS = (
    (r"_(e32|e64|sdwa|dpp)", ""),
    (r"_(dual|nc|num)_", "_"),
    (r"_not1", "n2"),
    (r"^v_add_co_ci", "v_addc_co"),
    (r"^v_sub(rev)?_co_ci", r"v_subb\1_co"),
    (r"^s_add_co_ci", "s_addc"),
    (r"^s_sub_co_ci", "s_subb"),
    (r"^(s_\w+|v_mad)_co_", r"\1_"),
    (r"_2addr_stride64", "2st64"),
    (r"_2addr", "2"),
    (r"^ds_read", "ds_load"),
    (r"^ds_write", "ds_store"),
)
# Commas inside brackets do not end a word.
_WORD = re.compile(r"(?:[^\s,\[(]+|\[.*?\]|\(.*?\))+,?")


@functools.cache
def _respelled(mnemonic: str) -> str:
    for pattern, spelling in _SPELLINGS:
        mnemonic = re.sub(pattern, spelling, mnemonic)
    return mnemonic


class Line:
    """One instruction. Decoding uses its modifiers up, so that none is silently ignored."""

    def __init__(self, text: str, gpu: Gpu) -> None:
        self.gpu = gpu
        self.mnemonic, *words = _WORD.findall(text)
        self.name = _respelled(self.mnemonic)
        count = 1 + sum(word.endswith(",") for word in words)
        self.operands: list[str] = [word.removesuffix(",") for word in words[:count]]
        self.modifiers: dict[str, str] = {}
        for word in words[count:]:
            name, _, value = word.partition(":")
            self.modifiers[name] = value

    def unknown(self) -> Unsupported:
        return Unsupported(f"the instruction {self.mnemonic}")

    def match(self, pattern: str) -> re.Match[str]:
        """Take the name apart."""
        if found := re.fullmatch(pattern, self.name):
            return found
        raise self.unknown()

    def exactly(self, count: int) -> list[str]:
        """The operands, of which there must be `count`."""
        if len(self.operands) != count:
            raise Unsupported(f"{self.mnemonic} with {len(self.operands)} operands, not {count}")
        return list(self.operands)

    def flag(self, name: str) -> bool:
        return self.modifiers.pop(name, None) is not None

    def word(self, name: str, default: str = "") -> str:
        return self.modifiers.pop(name, default)

    def number(self, name: str, default: int = 0) -> int:
        return int(self.modifiers.pop(name), 0) if name in self.modifiers else default

    def numbers(self, name: str, default: Sequence[int]) -> Sequence[int]:
        if name not in self.modifiers:
            return default
        return [int(item) for item in self.modifiers.pop(name).strip("[]").split(",")]

    def finish(self) -> None:
        if self.modifiers:
            raise Unsupported(f"the modifier {', '.join(self.modifiers)}")
