"""Folders of results, which keep an earlier run until a new one is whole.

A run writes into a subfolder, whose files move up when it ends. That needs no free space, and
works where the folder is a mount point.
"""

import contextlib
import itertools
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_dsv4_rocm.errors import SetupError
from vllm_dsv4_rocm.toolkit import display

RESULTS = "results.json"
"""A run writes this first. By it a command knows a folder for its own."""
COMPARED = "compared"
"""For a run that would otherwise replace the one that it is compared with."""
_OTHER_RUN = re.compile(rf"unfinished-\d+|{COMPARED}")


@dataclass
class Output:
    path: Path
    """Where to write. After the block, where the files are."""
    is_whole: bool = False
    """Set it once the run may replace an earlier one."""


def write(path: Path, content: str | bytes) -> None:
    """A reader finds the old content or the new, whatever happens meanwhile."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    except OSError as error:
        raise SetupError(
            f"Cannot write {path}: {error.strerror}. Make room, or change --output."
        ) from None
    finally:
        partial.unlink(missing_ok=True)


def _check(folder: Path, names: Collection[str], load: Callable[[Path], object]) -> None:
    held = {path.name for path in folder.iterdir() if not _OTHER_RUN.fullmatch(path.name)}
    if not held:
        return
    with contextlib.suppress(SetupError):
        load(folder)
        if held <= {RESULTS, *names}:
            return
    raise SetupError(f"{folder} holds other files. Name a new or empty folder with --output.")


def _new_subfolder(folder: Path) -> Path:
    numbers = itertools.count(1)
    while True:
        with contextlib.suppress(FileExistsError):
            (path := folder / f"unfinished-{next(numbers)}").mkdir()
            return path


def _move_up(source: Path, names: Collection[str]) -> None:
    for name in (RESULTS, *names):
        new, old = source / name, source.parent / name
        if old.is_dir():
            shutil.rmtree(old)
        if new.exists():
            new.replace(old)
        else:
            old.unlink(missing_ok=True)
    shutil.rmtree(source)


@contextlib.contextmanager
def output(
    folder: Path, names: Collection[str], load: Callable[[Path], object]
) -> Iterator[Output]:
    """However the block ends, a run that is not whole replaces nothing.

    `names` are all that a run may write beside `RESULTS`. `load` refuses another program's folder.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _check(folder, names, load)
        run = Output(_new_subfolder(folder))
    except OSError as error:
        raise SetupError(f"Cannot write {folder}: {error.strerror}. Change --output.") from None
    try:
        yield run
    finally:
        if not (run.path / RESULTS).exists():
            shutil.rmtree(run.path, ignore_errors=True)
        elif run.is_whole or not (folder / RESULTS).exists():
            _move_up(run.path, names)
            run.path = folder
        else:
            display.note(f"{folder} keeps the earlier run. This unfinished one is in {run.path}.")
