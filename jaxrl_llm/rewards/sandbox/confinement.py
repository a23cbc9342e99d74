"""The system calls that generated code may make, compiled by libseccomp. Any other fails as if the kernel lacked it.

With no second process, no shared memory and no mounts, the limit on address space bounds what the code can take.

What a sandbox sees: the interpreter, its standard library, chosen packages, and the shared libraries that they load.

Each is mounted alone at a fixed place, so it does not matter whose home or project folder it lives in.
"""

import ctypes
import errno
import functools
import importlib.metadata
import mmap
import re
import subprocess
import sys
import sysconfig
import tempfile
import termios
from pathlib import Path

from jaxrl_llm.errors import ConfigError

_FREE = """
    read readv pread64 write writev pwrite64 lseek sendfile open openat close dup dup2 dup3 fcntl pipe pipe2
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64 getcwd chdir fchdir
    mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 symlink symlinkat truncate ftruncate fsync fdatasync
    chmod fchmod fchmodat umask utimensat statfs fstatfs
    brk munmap mremap mprotect madvise
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait getsockname sendto recvfrom
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigtimedwait sigaltstack restart_syscall kill tgkill
    alarm setitimer getitimer pause nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times
    futex set_robust_list set_tid_address rseq sched_yield sched_getaffinity exit exit_group wait4
    getpid getppid gettid getuid geteuid getgid getegid getrlimit setrlimit getrusage getrandom sysinfo uname
"""
_ALLOW, _FAIL, _MASKED_EQUAL = 0x7FFF0000, 0x50000, 7
_CLONE_THREAD, _AF_UNIX, _INT = 0x10000, 1, 0xFFFFFFFF


class _Condition(ctypes.Structure):
    _fields_ = (("place", ctypes.c_uint), ("op", ctypes.c_int), ("mask", ctypes.c_uint64), ("value", ctypes.c_uint64))


@functools.cache
def compiled_filter() -> bytes:
    """Raises OSError where libseccomp is missing."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_FAIL | errno.ENOSYS))

    def rule(action: int, name: str, *condition: int) -> None:
        """Where argument number `place`, masked, has `value`."""
        tests = [_Condition(condition[0], _MASKED_EQUAL, *condition[1:])] if condition else []
        if (number := library.seccomp_syscall_resolve_name(name.encode())) >= 0:  # each processor lacks a few
            array = (_Condition * len(tests))(*tests)
            if failed := library.seccomp_rule_add_array(context, action, number, len(tests), array):
                raise OSError(-failed, f"libseccomp refused a rule for {name}")

    for name in _FREE.split():
        rule(_ALLOW, name)
    for request in ("TCGETS", "FIOCLEX", "FIONCLEX", "FIONBIO", "FIONREAD"):
        rule(_ALLOW, "ioctl", 1, _INT, getattr(termios, request))
    rule(_ALLOW, "mmap", 3, mmap.MAP_SHARED, 0)
    rule(_ALLOW, "mmap", 3, mmap.MAP_ANONYMOUS, 0)
    rule(_ALLOW, "prlimit64", 0, _INT, 0)
    rule(_ALLOW, "socketpair", 0, _INT, _AF_UNIX)  # for asyncio
    rule(_ALLOW, "clone", 0, _CLONE_THREAD, _CLONE_THREAD)
    rule(_FAIL | errno.EAGAIN, "clone", 0, _CLONE_THREAD, 0)
    rule(_FAIL | errno.EAGAIN, "fork")
    rule(_FAIL | errno.EAGAIN, "vfork")
    with tempfile.TemporaryFile() as file:
        failed = library.seccomp_export_bpf(context, file.fileno())
        library.seccomp_release(context)
        if failed:
            raise OSError(-failed, "libseccomp could not compile the filter")
        file.seek(0)
        return file.read()


PYTHON, LIBRARIES, HARNESS, PACKAGES = "/python/bin/python3", "/python/shared", "/harness", "/packages"
INSIDE = Path(__file__).with_name("inside")
_USELESS = ("_tkinter", "_curses", "readline", "nis.")  # with no screen or network, and they load many libraries


@functools.cache
def mounts(packages: tuple[str, ...]) -> tuple[str, ...]:
    """bubblewrap's arguments. All is read-only but /tmp, which the caller adds."""
    python, standard = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    home, extra = f"/python/{sys.platlibdir}/{standard.name}", package_files(packages)
    shown = {PYTHON: python, home: standard, f"{HARNESS}/{INSIDE.name}": INSIDE}
    shown |= {f"{PACKAGES}/{path.name}": path for path in extra}
    binaries = [python, *(file for file in standard.glob("lib-dynload/*.so") if not file.name.startswith(_USELESS))]
    binaries += [file for path in extra for file in [path, *path.rglob("*.so")] if file.suffix == ".so"]
    shown |= _libraries(binaries)
    folders = {"/dev", *(str(folder) for place in shown for folder in Path(place).parents[:-1])}
    arguments = [part for folder in sorted(folders) for part in ("--dir", folder)]  # or only their owner could enter
    arguments += [part for place, path in shown.items() for part in ("--ro-bind", str(path), place)]
    for name in ("site-packages", "dist-packages"):
        if (standard / name).is_dir() and not (standard / name).is_symlink():
            arguments += ["--tmpfs", f"{home}/{name}", "--remount-ro", f"{home}/{name}"]
    for device in ("/dev/null", "/dev/urandom"):
        arguments += ["--dev-bind", device, device]
    return tuple(arguments)


@functools.cache
def package_files(packages: tuple[str, ...]) -> tuple[Path, ...]:
    """What these packages, and those that they require, have at the top of site-packages."""
    found: dict[str, list[Path]] = {}
    waiting = list(packages)
    for name in waiting:
        try:
            package = importlib.metadata.distribution(name)
        except (importlib.metadata.PackageNotFoundError, ValueError):
            if name in packages:
                raise ConfigError(f"packages names {name!r}, which is not installed. Run: pip install {name}") from None
            continue  # required on another platform
        if package.name in found:
            continue
        tops = {file.parts[0] for file in package.files or ()} - {"..", "/", "__pycache__"}
        found[package.name] = [Path(str(package.locate_file(top))) for top in sorted(tops) if not top.endswith(".pth")]
        code = [path for path in found[package.name] if not path.name.endswith("-info") and "editable" not in path.name]
        if name in packages and not code:
            raise ConfigError(
                f"packages names {name!r}, whose code is not in site-packages, and the sandbox shows no project "
                "folder. Install it with pip, without --editable."
            )
        waiting += [
            re.split(r"[^\w.-]", line)[0] for line in package.requires or () if "extra" not in line.partition(";")[2]
        ]
    return tuple(dict.fromkeys(path for paths in found.values() for path in paths if path.exists()))


def _libraries(binaries: list[Path]) -> dict[str, Path]:
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, errors="surrogateescape").stdout
    found: dict[str, Path] = {}
    for name, path in re.findall(r"(?m)^\t(?:(\S+) => )?(/.*) \(0x\w+\)$", listing):
        name = name or path  # the loader, which a program names by its whole path
        found.setdefault(name if name.startswith("/") else f"{LIBRARIES}/{name}", Path(path))
    if (libc := found.get(f"{LIBRARIES}/libc.so.6")) and (unwinder := libc.with_name("libgcc_s.so.1")).exists():
        found.setdefault(f"{LIBRARIES}/{unwinder.name}", unwinder)  # which glibc loads late, to end a thread
    return found
