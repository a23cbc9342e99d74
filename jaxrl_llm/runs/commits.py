"""The files under `checkpoints/`: committing a step, finding damage in one, and removing it or setting it aside.

A commit records every file's checksum, and only a file that is missing or differs counts as damage. So no failure to
load, whatever its cause, can cost a good checkpoint.
"""

import itertools
import json
import os
import shutil
import time
from collections.abc import Callable, Collection
from pathlib import Path

from jaxrl_llm.errors import Error, summary
from jaxrl_llm.runs.folder import CONFIG, DRAFT, SEAL, SPARE, read, saved_steps, steps_named
from jaxrl_llm.storage import Location, bucket, disk, lease
from jaxrl_llm.storage.checksums import checksums

HOST = "host.json"
EVERYTHING = ("",)  # as the beginnings of files' names
_STRAGGLERS = 0.25  # seconds in which a failed save's last writes may still land


def home(run: Location, step: int) -> Location:
    """Return the folder of a step's checkpoint. That is its spare, for as long as there is a whole one."""
    spare = _spare(run, step)
    is_whole = os.path.isdir(spare) if isinstance(spare, Path) else SEAL in bucket.listing(spare)
    return spare if is_whole else _usual(run, step)


def _usual(run: Location, step: int) -> Location:
    return run / "checkpoints" / str(step)


def _spare(run: Location, step: int) -> Location:
    return run / "checkpoints" / f"{step}{SPARE}"


def draft(run: Location, step: int) -> Location:
    """Where a step is written. A store cannot rename, so there it is in place, and counts once it has its checksums."""
    return run / "checkpoints" / f"{step}{DRAFT}" if isinstance(run, Path) else _usual(run, step)


def commit(run: Location, step: int, files: dict[str, bytes]) -> None:
    """Add these files to the arrays in the draft, and make it a checkpoint."""
    folder = draft(run, step)
    write: Callable[..., None] = disk.write if isinstance(folder, Path) else bucket.write
    for name, content in files.items():
        write(folder / name, content)
    sealed = checksums(folder)
    sealed.pop(CONFIG, None)  # a spare that no resume reads, so an edit to it must not cost the step
    seal = json.dumps(sealed).encode()
    lease.confirm(run)  # a run that has lost its folder must not commit
    write(folder / SEAL, seal)
    if isinstance(folder, Path):
        for path in folder.rglob("*"):
            disk.sync(path)
        disk.sync(folder)
        disk.sync(folder.rename(_usual(run, step)).parent)
    _discard(_spare(run, step))


def make_room(run: Location, step: int) -> None:
    """Keep a step that was saved unfinished as a spare, which counts until the step has been committed again."""
    usual, spare = _usual(run, step), _spare(run, step)
    if step not in saved_steps(run):
        return
    if home(run, step) == usual:
        if isinstance(usual, Path):
            usual.rename(spare)
        else:
            _copy(usual, spare)
    _discard(usual)


def prune(run: Location, keep: int, best: int | None) -> None:
    lease.confirm(run)
    for step in saved_steps(run)[:-keep]:
        if step != best:
            _remove(run, step)


def _remove(run: Location, step: int) -> None:
    _discard(_usual(run, step))
    _discard(_spare(run, step))


def _discard(folder: Location) -> None:
    """Remove a checkpoint's folder, if there is one. It stops counting first, so that half cannot pass for it all."""
    if isinstance(folder, Path):
        if folder.exists():
            shutil.rmtree(folder.rename(folder.with_name(f"{folder.name}{DRAFT}-old")))
    elif bucket.listing(folder):
        bucket.remove(folder / SEAL)
        bucket.remove_folder(folder)


def check_drafts(run: Location) -> None:
    """In a store, a copy that lost its checksums looks like drafts, and to clear them would leave nothing."""
    if isinstance(run, Path) or saved_steps(run):
        return
    for name in filter(str.isdecimal, bucket.listing(run / "checkpoints")):
        if HOST in bucket.listing(folder := home(run, int(name))):
            raise Error(
                f"{folder} lacks {SEAL}, and the run has no other checkpoint. If it was copied there, finish the copy. "
                "If its save was cut off, remove that folder, and the run will start again."
            )


def clear_drafts(run: Location) -> None:
    if isinstance(run, Path):
        for _ in range(20):
            if not (drafts := list(run.glob(f"checkpoints/*{DRAFT}*"))):
                break
            for folder in drafts:
                shutil.rmtree(folder, ignore_errors=True)
            time.sleep(_STRAGGLERS)
        return
    lease.confirm(run)
    for name in steps_named(bucket.listing(run / "checkpoints")):
        if SEAL not in bucket.listing(folder := run / "checkpoints" / name):
            bucket.remove_folder(folder)


def set_aside(run: Location, step: int) -> Location:
    """Under a name that no run reads or removes."""
    folder, names = home(run, step), (f"{step}.damaged{f'-{n}' * (n > 1)}" for n in itertools.count(1))
    if isinstance(folder, Path):
        with disk.writing(folder.parent):
            return folder.rename(next(path for name in names if not (path := folder.with_name(name)).exists()))
    taken = bucket.listing(folder.parent)
    target = folder.parent / next(name for name in names if name not in taken)
    with bucket.writing(target):
        lease.confirm(run)
        _copy(folder, target)
        _remove(run, step)
    return target


def _copy(folder: bucket.Remote, target: bucket.Remote) -> None:
    """Copy a checkpoint within its bucket. The checksums go last, so that half a copy does not count."""
    for name in sorted(bucket.files(folder), key=lambda name: name == SEAL):
        bucket.client().cp_file(str(folder / name), str(target / name))


def damage(
    run: Location, step: int, needed: tuple[str, ...] = EVERYTHING, share: Callable[[int], Collection[int]] = range
) -> str | None:
    """What is wrong with the files whose names begin as `needed`, if anything is. `share` picks some of so many."""
    folder = home(run, step)
    try:
        if not (written := _sealed(read(folder / SEAL))):
            return f"{SEAL} is missing or garbled"
        names = [name for name in written if name.startswith(needed)]
        names = [names[place] for place in share(len(names))]
        found = checksums(folder, names)
    except OSError as error:
        raise Error(
            f"The checkpoint {folder} cannot be read ({summary(error)}). Check its permissions and its disk. "
            "If it is lost, move it out of that folder, and the one before it will be used."
        ) from error
    for name in names:
        if name not in found:
            return f"{name} is missing"
        (size, crc), (old_size, old_crc) = found[name], written[name]
        if size != old_size:
            return f"{name} has {size:,} bytes, and had {old_size:,}"
        if crc != old_crc and None not in (crc, old_crc):
            return f"{name} does not match its checksum"
    return None


def _sealed(content: bytes) -> dict[str, tuple[int, int | None]]:
    try:
        written = {name: (int(size), crc) for name, (size, crc) in json.loads(content).items()}
    except (ValueError, TypeError, AttributeError):
        return {}
    inside = all(name.isprintable() and not {"", ".."} & set(name.split("/")) for name in written)
    return written if inside and HOST in written else {}
