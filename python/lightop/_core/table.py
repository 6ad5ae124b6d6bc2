"""Plain-text tables."""

from collections.abc import Sequence


def aligned(lines: Sequence[Sequence[str]], text_columns: int) -> str:
    """A table whose first `text_columns` are flush left, and the rest, being numbers, flush right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )
