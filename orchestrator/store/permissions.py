"""Finding what this user may not read or write, and the command that would allow it."""

import grp
import os
import pwd
import shlex
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import NamedTuple

# These hold their owner's variables and secrets, or copies of code. Nobody else needs them.
_PRIVATE_FILES = ("*.env", "*.withheld", "notify", "state.format-*")
_PRIVATE_FOLDERS = ("copies*", ".debug", ".trash")


class Access(Enum):
    ENTER = "enter", "x", True
    LIST = "list", "rx", True
    FILL = "write to", "rwx", True
    REPLACE = "replace others' files in", "", True  # The folder's sticky bit forbids it.
    READ = "read", "r", False
    WRITE = "write to", "rw", False
    RUN = "run", "rx", False

    def __init__(self, verb: str, bits: str, is_to_folders: bool) -> None:
        self.verb, self.bits, self.is_to_folders = verb, bits, is_to_folders


class Lack(NamedTuple):
    path: Path
    access: Access
    top: Path | None = None  # The folder for all of which it is needed.


def lacks_at(path: Path, access: Access, top: Path | None = None) -> Iterator[Lack]:
    """A path that does not exist lacks nothing."""
    bits = {"r": os.R_OK, "w": os.W_OK, "x": os.X_OK}
    if os.access(path, sum(bits[letter] for letter in access.bits)):
        with suppress(FileNotFoundError):
            status = path.stat()
            is_sticky = status.st_mode & stat.S_ISVTX and os.getuid() not in (0, status.st_uid)
            if access is Access.FILL and is_sticky:
                yield Lack(path, Access.REPLACE, top)
    elif os.access(path, os.F_OK):
        yield Lack(path, access, top)
    else:
        above = (each for each in reversed(path.resolve().parents) if os.access(each, os.F_OK))
        yield from (Lack(each, Access.ENTER) for each in above if not os.access(each, os.X_OK))


def lacks_below(folder: Path, access: Access, top: Path) -> Iterator[Lack]:
    """`access` is needed to each folder. Each file must be readable."""
    yield from lacks_at(folder, access, top)
    for above, folders, files in os.walk(folder):
        folders[:] = (each for each in folders if not any(map(Path(each).match, _PRIVATE_FOLDERS)))
        for name in folders:
            yield from lacks_at(Path(above, name), access, top)
        for name in files:
            if not any(map(Path(name).match, _PRIVATE_FILES)):
                yield from lacks_at(Path(above, name), Access.READ, top)


def explained(lacks: Iterable[Lack]) -> tuple[list[str], list[str]]:
    """A line for each kind of lack, and the shell commands by which their owner grants them."""
    alike: dict[tuple[Path, Access, int, str], list[Lack]] = {}
    for lack in dict.fromkeys(lacks):
        with suppress(FileNotFoundError):  # A running job has just replaced it.
            status = lack.path.stat()
            grant = _grant(lack.access, status.st_gid)
            key = lack.top or lack.path, lack.access, status.st_uid, grant
            alike.setdefault(key, []).append(lack)
    lines, commands = [], []
    for (top, access, uid, grant), (first, *others) in alike.items():
        more = f", and {len(others):,} more in {top}" if others else ""
        lines.append(f"{access.verb} {first.path} ({_described(first.path)}){more}")
        if others:
            kind, files = ("d", ()) if access.is_to_folders else ("f", _PRIVATE_FILES)
            names = " -o ".join(f"-name {shlex.quote(name)}" for name in _PRIVATE_FOLDERS + files)
            commands.append(
                f"find {shlex.quote(str(top))} \\( {names} \\) -prune -o -type {kind} "
                f"-user {user_name(uid)} -exec {grant} {{}} +"
            )
        else:
            commands.append(f"{grant} {shlex.quote(str(first.path))}")
    return lines, commands


def _grant(access: Access, gid: int) -> str:
    if access is Access.REPLACE:
        return "chmod -t"
    if gid in (os.getegid(), *os.getgroups()):
        return f"chmod g+{access.bits}"
    return f"setfacl -m u:{user_name(os.getuid())}:{access.bits}"


def _described(path: Path) -> str:
    status, group = path.stat(), None
    with suppress(KeyError):
        group = grp.getgrgid(status.st_gid).gr_name
    return f"{stat.filemode(status.st_mode)} {user_name(status.st_uid)} {group or status.st_gid}"


def user_name(uid: int) -> str:
    with suppress(KeyError):  # Someone who has left, or a pod's user, may have no account.
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def make_own(file: Path) -> None:
    """Replace another user's file that cannot be written by a copy, which its folder allows."""
    if file.is_symlink() or not file.is_file() or os.access(file, os.W_OK):
        return
    if file.stat().st_uid != os.getuid() and os.access(file.parent, os.W_OK):
        copy = file.with_name(f".{file.name}.{os.urandom(4).hex()}")
        try:
            shutil.copy2(file, copy)
            copy.replace(file)
        finally:
            copy.unlink(missing_ok=True)


def make_own_below(folder: Path, is_never_rewritten: Callable[[str], object]) -> None:
    """For a trainer that goes on in a folder that an earlier owner's job wrote."""
    for above, folders, files in os.walk(folder):
        folders[:] = (name for name in folders if not is_never_rewritten(name))
        for name in files:
            make_own(Path(above, name))
