"""Runs a program that can open no network connection, and no file but the system's and its own.

A document can name a URL or a path in dozens of ways, which no list of settings covers. So the
kernel refuses them all: Landlock the files, and a seccomp filter the sockets. Neither needs
privileges. The arguments are a folder that the program may write, its seconds, and its command.
"""

import contextlib
import ctypes
import errno
import os
import platform
import resource
import socket
import struct
import sys
from pathlib import Path

from galley.server.documents.worker import MAX_MEMORY

UNSUPPORTED = 78  # The exit status if this kernel cannot confine the program.

_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/share"),
    *("/usr/local/share/fonts", "/etc/fonts", "/var/cache/fontconfig"),
    *("/etc/ld.so.cache", "/etc/libreoffice", "/var/lib/libreoffice", "/var/spool/libreoffice"),
    "/dev/urandom",
)
_MAX_FILE_BYTES = 1 << 30

# From linux/landlock.h. The system calls have the same numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _PATH_BENEATH = 444, 445, 446, 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_FILE, _MAKE_SOCK = 1, 2, 4, 8, 32, 512
_EVERYTHING = (1 << 13) - 1
# From linux/prctl.h, linux/seccomp.h and linux/filter.h.
_SET_NO_NEW_PRIVS, _SET_SECCOMP, _MODE_FILTER = 38, 22, 2
_LOAD, _JUMP_IF_EQUAL, _RETURN, _ALLOW, _FAIL = 0x20, 0x15, 0x06, 0x7FFF0000, 0x50000
_SOCKET_CALL = {"x86_64": 41, "aarch64": 198}

_libc = ctypes.CDLL(None, use_errno=True)


def main(folder: str, seconds: int, command: list[str]) -> None:
    if sys.platform != "linux" or platform.machine() not in _SOCKET_CALL:
        sys.exit(UNSUPPORTED)
    program = Path(command[0]).resolve()
    _limit_resources(seconds)
    try:
        _checked(_libc.prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        _confine_files(folder, program)
        _forbid_network()
    except OSError:
        sys.exit(UNSUPPORTED)
    os.execv(program, command)


def _limit_resources(seconds: int) -> None:
    for limit, value in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, seconds),  # This ends it even if the server has been killed.
        (resource.RLIMIT_DATA, MAX_MEMORY),
        (resource.RLIMIT_FSIZE, _MAX_FILE_BYTES),
    ):
        with contextlib.suppress(ValueError):  # The limit is already lower.
            resource.setrlimit(limit, (value, value))
    with contextlib.suppress(OSError):  # The OOM killer should pick this, not the engine.
        Path("/proc/self/oom_score_adj").write_text("1000")


def _confine_files(folder: str, program: Path) -> None:
    # LibreOffice's own packages install under /opt, as NAME/program/soffice.
    installation = str(program.parents[1] if program.parent.name == "program" else program)
    rights = dict.fromkeys((*_SYSTEM, installation), _EXECUTE | _READ_FILE | _READ_DIR)
    rights["/dev/null"] = _READ_FILE | _WRITE_FILE
    rights["/tmp"] = _MAKE_SOCK | _REMOVE_FILE  # LibreOffice puts a socket there, whatever TMPDIR.
    rights[folder] = _EVERYTHING
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, struct.pack("Q", _EVERYTHING), 8, 0))
    for path, allowed in rights.items():
        if os.path.exists(path):
            allowed &= _EVERYTHING if os.path.isdir(path) else _EXECUTE | _READ_FILE | _WRITE_FILE
            rule = struct.pack("=Qi", allowed, os.open(path, os.O_PATH))
            _checked(_libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0))
    _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0))


def _forbid_network() -> None:
    steps = (
        (_LOAD, 0, 0, 0),  # The call's number.
        (_JUMP_IF_EQUAL, 0, 3, _SOCKET_CALL[platform.machine()]),
        (_LOAD, 0, 0, 16),  # Its first argument.
        (_JUMP_IF_EQUAL, 1, 0, socket.AF_UNIX),
        (_RETURN, 0, 0, _FAIL | errno.EACCES),
        (_RETURN, 0, 0, _ALLOW),
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    _checked(_libc.prctl(_SET_SECCOMP, _MODE_FILTER, program, 0, 0))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
