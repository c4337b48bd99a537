"""Messages and progress for the person at the terminal, on standard error."""

import sys
from collections.abc import Callable, Iterable, Iterator

from kdist.text.display.style import replace_control_codes


def print_message(message: str) -> None:
    """Write one line."""
    print(replace_control_codes(" ".join(message.split())), file=sys.stderr)


def track_blocks[Block](blocks: Iterable[Block], size: Callable[[Block], int]) -> Iterator[Block]:
    """Count the texts of each finished block, on a terminal, once the run has lasted a second."""
    if not sys.stderr.isatty():
        yield from blocks
        return
    from tqdm import tqdm

    with tqdm(unit=" texts", unit_scale=True, leave=False, delay=1) as bar:
        for block in blocks:
            yield block
            bar.update(size(block))


def track_steps[Block](steps: Iterable[Block], total: int) -> Iterable[Block]:
    """Count the steps of a long computation, on a terminal, once it has lasted a second."""
    if not sys.stderr.isatty():
        return steps
    from tqdm import tqdm

    return tqdm(steps, total=total, unit=" steps", leave=False, delay=1)
