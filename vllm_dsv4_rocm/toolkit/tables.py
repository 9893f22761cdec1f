"""Tables for reports."""

from collections.abc import Collection, Sequence


def markdown(rows: Sequence[Sequence[str]], text_columns: Collection[int]) -> str:
    """Padded so that it also reads well in a terminal. The first row is the headings."""
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * (n - 1) + ("-" if i in text_columns else ":") for i, n in enumerate(widths)]

    def line(row: Sequence[str]) -> str:
        cells = enumerate(zip(row, widths, strict=True))
        padded = (cell.ljust(n) if i in text_columns else cell.rjust(n) for i, (cell, n) in cells)
        return f"| {' | '.join(padded)} |"

    return "\n".join(map(line, [rows[0], rule, *rows[1:]]))
