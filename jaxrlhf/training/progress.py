"""Progress: plain lines, and on a terminal a bar below them."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

Say = Callable[[str], None]


def print_now(line: str) -> None:
    tqdm.write(line)
    sys.stdout.flush()


@contextlib.contextmanager
def progress_bar(steps: int, say: Say) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each finished step. The bar starts after the first, which compiles."""
    bar = None

    def advance(step: int) -> None:
        nonlocal bar
        if bar is not None:
            bar.update()
        elif say is print_now and sys.stdout.isatty():
            shape = "{percentage:3.0f}%|{bar}| {n}/{total} steps, {remaining} left"
            bar = tqdm(total=steps, initial=step, file=sys.stdout, leave=False, dynamic_ncols=True, bar_format=shape)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()
