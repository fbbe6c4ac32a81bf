"""Writes every file of results, so that neither a failure nor a slip of the hand costs an earlier one."""

import contextlib
import errno
import os
import re
import secrets
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

_START_BYTES = 65536
# A file may be writable where it cannot be replaced: in another's folder, or mounted into a container.
_CANNOT_REPLACE = (errno.EACCES, errno.EPERM, errno.EBUSY)


class FileKind(NamedTuple):
    name: str  # For a sentence.
    start: bytes  # A regular expression that such files begin with.


def check_output(name: str | os.PathLike[str], option: str, kind: FileKind | None) -> None:
    """To be called before measuring. An earlier file must be empty or of that kind, if one is given."""
    path, value = Path(name), f"{option} is {os.fspath(name)!r}"
    if path.exists():
        is_writable = not path.is_dir() and os.access(path, os.W_OK)
    else:
        target = Path(os.path.realpath(path))  # Which is a link only in a loop of them.
        is_writable = not target.is_symlink() and target.parent.is_dir() and os.access(target.parent, os.W_OK)
    if not is_writable:
        raise ValueError(f"{value}, which cannot be written. Name a file in a writable folder.")
    if kind is not None and path.exists() and not is_stream(path):
        with path.open("rb") as file:
            start = file.read(_START_BYTES)
        if start and not re.match(kind.start, start, re.DOTALL):
            raise ValueError(
                f"{value}, which exists and is not {kind.name}. Name another file, or delete it."
            )


def is_stream(path: Path) -> bool:
    """Whether what is written is added to what went before, as in a pipe, a device or /dev/stdout."""
    return path.exists() and (not path.is_file() or _descriptor(path) is not None)


def write_output(name: str | os.PathLike[str], data: bytes) -> None:
    """Replaces a file whole or not at all, or adds to a stream. An OSError names the file."""
    path = Path(name)
    try:
        if is_stream(path):
            _add_to_stream(path, data)
        else:
            _replace(Path(os.path.realpath(path)), data)  # A link stays one.
    except OSError as error:
        raise OSError(f"Cannot write {os.fspath(name)}: {error.strerror}.") from error


def _descriptor(path: Path) -> int | None:
    """The open file that a name such as /dev/fd/3 stands for, or a link to that, such as /dev/stdout."""
    if not path.is_symlink():
        return None
    if path.parent.resolve() == Path("/dev/fd").resolve():
        return int(path.name)
    return _descriptor(path.parent / path.readlink())


def _add_to_stream(path: Path, data: bytes) -> None:
    if (descriptor := _descriptor(path)) is None:
        path.write_bytes(data)
        return
    # Opening it anew would empty a file that the shell has redirected it to.
    sys.stdout.flush()
    with open(descriptor, "wb", closefd=False) as stream:
        stream.write(data)


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".moesaic-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            if path.exists():
                _copy_permissions(path, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # A network's disk may say only now that it is full.
        draft.replace(path)
    except OSError as error:
        if error.errno not in _CANNOT_REPLACE:
            raise
        path.write_bytes(data)
    finally:
        if draft.exists():
            draft.unlink()


def _copy_permissions(path: Path, draft: Path) -> None:
    with contextlib.suppress(OSError):  # Some file systems have none, and only root may give a file away.
        shutil.copymode(path, draft)
        os.chown(draft, path.stat().st_uid, path.stat().st_gid)
