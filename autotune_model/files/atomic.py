"""How every file is written: whole, or not at all."""

import errno
import fcntl
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

DRAFT_PREFIX = ".autotune-model-draft-"


def write_file(path: Path | str, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


@contextmanager
def replacing(path: Path | str, *, sync: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of ``path`` if the block ends without an error.

    The owner and mode stay, and a symlink is written through. A hard link, which may be a backup,
    keeps the old content. With ``sync=False``, a power cut may leave the file empty.
    """
    try:
        if Path(path).exists() and not Path(path).is_file():  # Such as /dev/stdout.
            with Path(path).open("wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        if target.exists() and not os.access(target.parent, os.W_OK):  # No room for a draft.
            yield (content := io.BytesIO())
            _overwrite(target, content.getvalue())
            return
        remove_abandoned_drafts(target.parent)
        with _draft(target.parent) as (draft, file):
            keeps_owner = take_owner_and_mode(file, target)
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
            if not (keeps_owner and _renamed(draft, target)):
                _overwrite(target, draft.read_bytes())
    except OSError as error:
        if error.errno and (not error.filename or DRAFT_PREFIX in str(error.filename)):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
        raise


def append_lines(path: Path, lines: bytes) -> None:
    """All of them or none. A line that a killed writer left open is ended first."""
    with path.open("a+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            lines = b"\n" + lines
        try:
            while lines:
                lines = lines[file.write(lines) :]
        except OSError as error:
            file.truncate(size)
            raise OSError(error.errno, error.strerror, str(path)) from None


def remove_abandoned_drafts(folder: Path) -> None:
    """Those of killed writers, whose locks the system has released."""
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        with suppress(OSError), draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()


@contextmanager
def _draft(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    while True:
        draft = folder / f"{DRAFT_PREFIX}{os.urandom(8).hex()}"
        with draft.open("xb") as file:
            try:
                with suppress(OSError):  # Where nothing can be locked, nothing is removed either.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if draft.exists():  # Until it was locked, it looked abandoned.
                    yield draft, file
                    return
            finally:
                draft.unlink(missing_ok=True)


def take_owner_and_mode(file: BinaryIO, target: Path) -> bool:
    """False if the target is someone else's."""
    if not target.exists():
        return True
    old, new = target.stat(), os.fstat(file.fileno())
    try:
        os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
        if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
            os.fchown(file.fileno(), old.st_uid, old.st_gid)
    except OSError:
        return False
    return True


def _renamed(draft: Path, target: Path) -> bool:
    try:
        draft.replace(target)
    except OSError as error:
        if error.errno != errno.EBUSY:  # A single file that is mounted into a container.
            raise
        return False
    return True


def _overwrite(target: Path, content: bytes) -> None:
    """For a file that must stay the same file. After a fault or Ctrl-C, it is put back."""
    with target.open("r+b", buffering=0) as file:
        old = file.readall()
        try:
            # Growing comes first, since that is what a full disk refuses.
            _write_all(file.fileno(), content[len(old) :], len(old))
            _write_all(file.fileno(), content[: len(old)], 0)
        except BaseException:
            file.truncate(len(old))
            with suppress(OSError):  # It stops where the new content did.
                _write_all(file.fileno(), old, 0)
            raise
        file.truncate(len(content))


def _write_all(descriptor: int, content: bytes, offset: int) -> None:
    written = 0
    while written < len(content):
        written += os.pwrite(descriptor, content[written:], offset + written)
    os.fsync(descriptor)
