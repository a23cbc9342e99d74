"""What generated code can reach from a sandbox: which system calls it may make, and which files it sees.

The system calls are an allowlist, which libseccomp compiles. A call that is not listed fails as if the kernel lacked
it. The code can make no second process, no shared memory and no mounts, so the limit on its address space bounds the
memory that it can take.

The files are the interpreter, its standard library, the chosen packages, and the shared libraries that these load.
Each is mounted by itself at a fixed path, so the home or project folder that holds it stays hidden.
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

# Paths inside the sandbox.
PYTHON = "/python/bin/python3"
LIBRARIES = "/python/shared"
HARNESS = "/harness"
PACKAGES = "/packages"

INSIDE = Path(__file__).with_name("inside")  # The package that is mounted under `HARNESS`.

# These extension modules are useless without a screen or a network, and they load many shared libraries.
_SKIPPED_EXTENSIONS = ("_tkinter", "_curses", "readline", "nis.")

# These system calls are allowed with any arguments. `compiled_filter` allows a few more, with certain arguments.
_ALLOWED_CALLS = """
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

# Constants from the headers of libseccomp and Linux.
_ALLOW = 0x7FFF0000  # SCMP_ACT_ALLOW
_FAIL = 0x50000  # SCMP_ACT_ERRNO, whose low bits take the error number.
_MASKED_EQUAL = 7  # SCMP_CMP_MASKED_EQ
_CLONE_THREAD = 0x10000
_AF_UNIX = 1
_INT_MASK = 0xFFFFFFFF  # The bits of an argument that a C int uses.


class _Condition(ctypes.Structure):
    """libseccomp's `scmp_arg_cmp`, which compares one argument of a system call with a value."""

    _fields_ = (("index", ctypes.c_uint), ("op", ctypes.c_int), ("mask", ctypes.c_uint64), ("value", ctypes.c_uint64))


@functools.cache
def compiled_filter() -> bytes:
    """Return the seccomp filter as a BPF program. Raise `OSError` if libseccomp is missing or rejects the filter."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(_FAIL | errno.ENOSYS))

    def rule(action: int, name: str, *conditions: _Condition) -> None:
        number = library.seccomp_syscall_resolve_name(name.encode())
        if number < 0:  # Each CPU architecture lacks a few of the calls.
            return
        array = (_Condition * len(conditions))(*conditions)
        failed = library.seccomp_rule_add_array(context, action, number, len(conditions), array)
        if failed:
            raise OSError(-failed, f"libseccomp refused a rule for {name}")

    def argument(index: int, *, mask: int, equals: int) -> _Condition:
        return _Condition(index, _MASKED_EQUAL, mask, equals)

    for name in _ALLOWED_CALLS.split():
        rule(_ALLOW, name)
    for request in ("TCGETS", "FIOCLEX", "FIONCLEX", "FIONBIO", "FIONREAD"):
        rule(_ALLOW, "ioctl", argument(1, mask=_INT_MASK, equals=getattr(termios, request)))
    # A mapping may be shared or anonymous, but not both.
    rule(_ALLOW, "mmap", argument(3, mask=mmap.MAP_SHARED, equals=0))
    rule(_ALLOW, "mmap", argument(3, mask=mmap.MAP_ANONYMOUS, equals=0))
    rule(_ALLOW, "prlimit64", argument(0, mask=_INT_MASK, equals=0))  # Process 0 means the caller itself.
    rule(_ALLOW, "socketpair", argument(0, mask=_INT_MASK, equals=_AF_UNIX))  # asyncio needs a socket pair.
    # Threads are allowed. A new process fails with EAGAIN, which is reported as the limit on processes.
    rule(_ALLOW, "clone", argument(0, mask=_CLONE_THREAD, equals=_CLONE_THREAD))
    rule(_FAIL | errno.EAGAIN, "clone", argument(0, mask=_CLONE_THREAD, equals=0))
    rule(_FAIL | errno.EAGAIN, "fork")
    rule(_FAIL | errno.EAGAIN, "vfork")

    with tempfile.TemporaryFile() as file:
        failed = library.seccomp_export_bpf(context, file.fileno())
        library.seccomp_release(context)
        if failed:
            raise OSError(-failed, "libseccomp could not compile the filter")
        file.seek(0)
        return file.read()


@functools.cache
def mounts(packages: tuple[str, ...]) -> tuple[str, ...]:
    """Return bubblewrap's arguments for the files in a sandbox. All are read-only; the caller adds a writable /tmp."""
    python = Path(sys.executable).resolve()
    stdlib = Path(sysconfig.get_path("stdlib"))
    stdlib_inside = f"/python/{sys.platlibdir}/{stdlib.name}"
    package_paths = package_files(packages)

    binaries = [python]
    binaries += [file for file in stdlib.glob("lib-dynload/*.so") if not file.name.startswith(_SKIPPED_EXTENSIONS)]
    for path in package_paths:
        binaries += [file for file in [path, *path.rglob("*.so")] if file.suffix == ".so"]

    # This maps each path in the sandbox to the path on the host that is mounted there.
    mounted = {PYTHON: python, stdlib_inside: stdlib, f"{HARNESS}/{INSIDE.name}": INSIDE}
    mounted |= {f"{PACKAGES}/{path.name}": path for path in package_paths}
    mounted |= _shared_libraries(binaries)

    arguments = []
    # If bubblewrap were left to make the parent folders, only their owner could enter them.
    parents = {str(folder) for target in mounted for folder in Path(target).parents[:-1]}
    for folder in sorted({"/dev", *parents}):
        arguments += ["--dir", folder]
    for target, source in mounted.items():
        arguments += ["--ro-bind", str(source), target]
    for name in ("site-packages", "dist-packages"):  # Hide packages that are installed under the standard library.
        if (stdlib / name).is_dir() and not (stdlib / name).is_symlink():
            arguments += ["--tmpfs", f"{stdlib_inside}/{name}", "--remount-ro", f"{stdlib_inside}/{name}"]
    for device in ("/dev/null", "/dev/urandom"):
        arguments += ["--dev-bind", device, device]
    return tuple(arguments)


@functools.cache
def package_files(packages: tuple[str, ...]) -> tuple[Path, ...]:
    """Return the top-level entries of site-packages that belong to these packages or to their dependencies."""
    paths_by_package: dict[str, list[Path]] = {}
    queue = list(packages)
    for name in queue:  # The loop appends each package's dependencies to the queue.
        try:
            package = importlib.metadata.distribution(name)
        except (importlib.metadata.PackageNotFoundError, ValueError):
            if name in packages:
                raise ConfigError(f"packages names {name!r}, which is not installed. Run: pip install {name}") from None
            continue  # This dependency is needed only on another platform.
        if package.name in paths_by_package:
            continue
        entries = {file.parts[0] for file in package.files or ()} - {"..", "/", "__pycache__"}
        paths = [Path(str(package.locate_file(entry))) for entry in sorted(entries) if not entry.endswith(".pth")]
        paths_by_package[package.name] = paths
        has_code = any(not path.name.endswith("-info") and "editable" not in path.name for path in paths)
        if name in packages and not has_code:
            raise ConfigError(
                f"packages names {name!r}, whose code is not in site-packages, and the sandbox shows no project "
                "folder. Install it with pip, without --editable."
            )
        for requirement in package.requires or ():
            if "extra" not in requirement.partition(";")[2]:
                queue.append(re.split(r"[^\w.-]", requirement)[0])
    return tuple(dict.fromkeys(path for paths in paths_by_package.values() for path in paths if path.exists()))


def _shared_libraries(binaries: list[Path]) -> dict[str, Path]:
    """Return the host's path for each shared library that the binaries load, keyed by its path in the sandbox."""
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True, errors="surrogateescape").stdout
    libraries: dict[str, Path] = {}
    for name, path in re.findall(r"(?m)^\t(?:(\S+) => )?(/.*) \(0x\w+\)$", listing):
        name = name or path  # The dynamic loader has no short name: a program names it by its whole path.
        libraries.setdefault(name if name.startswith("/") else f"{LIBRARIES}/{name}", Path(path))
    libc = libraries.get(f"{LIBRARIES}/libc.so.6")
    if libc is not None:
        unwinder = libc.with_name("libgcc_s.so.1")  # ldd misses this library, which glibc loads when a thread ends.
        if unwinder.exists():
            libraries.setdefault(f"{LIBRARIES}/{unwinder.name}", unwinder)
    return libraries
