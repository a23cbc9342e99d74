"""Reading and writing objects in Google Cloud Storage.

gcsfs makes every request. This file adds CRC-32C checks with retries, appends that are safe to retry, and errors that
say what to do. gcsfs and etils are imported only at the first request.
"""

import base64
import contextlib
import functools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import google_crc32c

from jaxrl_llm.errors import ConfigError, Error, summary

if TYPE_CHECKING:
    from etils import epath
    from gcsfs import GCSFileSystem

type Remote = "epath.Path"
ObjectInfo = dict[str, Any]  # The store's JSON description of an object.

_CONNECT_TIMEOUT = 15  # Seconds to wait for a bucket's first answer. By itself, gcsfs would retry for much longer.
_ATTEMPTS = 3  # How many times a transfer is tried if its checksum does not match.
_BLOCK = 2**22  # The bytes that are read at a time.
_DAMAGED = "what arrived does not match its checksum"
_ACCESS = "Check the connection, and that your credentials (`gcloud auth application-default login`) have"
READ_ACCESS = f"{_ACCESS} the role Storage Object Viewer on the bucket"
WRITE_ACCESS = f"{_ACCESS} the role Storage Object User on the bucket"


@functools.cache
def client() -> "GCSFileSystem":
    """Return the gcsfs file system, which is the same instance that Orbax and epath use."""
    from etils.epath.backend import fsspec_backend

    # Without a handler, gcsfs prints a traceback for the errors that this file explains.
    logging.getLogger("gcsfs").addHandler(logging.NullHandler())
    shared = fsspec_backend.fs("gs://")
    # By default gcsfs caches listings forever, which hides what TensorStore and other hosts write.
    shared.dircache.use_listings_cache = False
    shared.dircache.clear()
    return shared


def connect(name: str) -> Remote:
    """Return the path for a gs:// name, or raise unless its bucket exists and may be listed."""
    # The clients would take these characters as wildcards, or as parts of a URL.
    if not re.fullmatch(r"gs://[\w.-]+(/[^*?#\[\]\n]*)?", name) or ".." in name.split("/"):
        raise ConfigError(f"{name!r} is not a folder in a bucket. Write gs://BUCKET/FOLDER, without .. or * ? # [ ].")
    from etils import epath

    path = epath.Path(name)
    bucket, key = _split(path)
    with reading(path):
        try:
            client().call("GET", "b/{}/o", bucket, prefix=key and f"{key}/", maxResults=1, timeout=_CONNECT_TIMEOUT)
        except FileNotFoundError:
            raise ConfigError(f"The bucket of {path} does not exist. Check its name, or create it.") from None
    return path


@contextlib.contextmanager
def reading(path: Remote) -> Iterator[None]:
    """Turn a failure to read `path` into a `ConfigError` that names the access that is needed."""
    with explaining(ConfigError, f"{path} cannot be read", READ_ACCESS):
        yield


@contextlib.contextmanager
def writing(path: Remote, kind: type[Error] = ConfigError) -> Iterator[None]:
    """Turn a failure to write `path` into an error of type `kind` that names the access that is needed."""
    with explaining(kind, f"{path} cannot be written", WRITE_ACCESS):
        yield


@contextlib.contextmanager
def explaining(kind: type[Error], problem: str, fix: str) -> Iterator[None]:
    """Turn another library's exception into an error of type `kind` that states `problem` and `fix`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # The exceptions of gcsfs, aiohttp and google-auth share no base class.
        raise kind(f"{problem} ({summary(error)}). {fix}.") from error


def read(path: Remote) -> bytes | None:
    """Return an object's content, checked against its checksum, or None if there is no such object."""
    with reading(path), contextlib.suppress(FileNotFoundError):
        for _ in range(_ATTEMPTS):
            content: bytes = client().cat_file(str(path))
            if recorded_crc(client().info(str(path))) in (None, google_crc32c.value(content)):
                return content
        raise OSError(_DAMAGED)
    return None


def write(path: Remote, content: bytes) -> None:
    """Write an object, and send it again if it arrives damaged."""
    _send(path, lambda: client().pipe_file(str(path), content), google_crc32c.value(content))


def upload(file: Path, path: Remote) -> None:
    """Copy a local file to an object, and send it again if it arrives damaged."""
    _send(path, lambda: client().put_file(str(file), str(path)), _crc_of(file))


def download(path: Remote, file: Path) -> None:
    """Copy an object to a local file, and raise if it arrives damaged."""
    file.parent.mkdir(exist_ok=True)
    client().get_file(str(path), str(file))
    if recorded_crc(client().info(str(path))) not in (None, _crc_of(file)):
        raise OSError(f"{path.name}: {_DAMAGED}")


def recorded_crc(entry: ObjectInfo) -> int | None:
    """Return the CRC-32C in the store's description of an object. Some kinds of encryption hide it."""
    return int.from_bytes(base64.b64decode(entry["crc32c"])) if entry.get("crc32c") else None


def _send(path: Remote, send: Callable[[], object], crc: int) -> None:
    """Call `send` until the object has the checksum `crc`, and raise after `_ATTEMPTS` failures."""
    for _ in range(_ATTEMPTS):
        send()
        if recorded_crc(client().info(str(path))) in (None, crc):
            return
    raise OSError(f"{path.name}: {_DAMAGED}")


def _crc_of(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK):
            crc = google_crc32c.extend(crc, block)
    return crc


def remove(path: Remote) -> None:
    """Delete an object, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        client().rm_file(str(path))


def remove_folder(folder: Remote) -> None:
    """Delete every object under a folder, if there are any."""
    with contextlib.suppress(FileNotFoundError):
        client().rm(str(folder), recursive=True)


def files(folder: Remote) -> dict[str, ObjectInfo]:
    """Return the store's description of each object under a folder, by its relative path."""
    prefix = str(folder).removeprefix("gs://") + "/"
    with reading(folder):
        entries = client().find(str(folder), detail=True)
    return {name.removeprefix(prefix): entry for name, entry in entries.items() if not name.endswith("/")}


def listing(folder: Remote) -> dict[str, str | None]:
    """Return each name in a folder with its generation, which identifies a file's content. A subfolder has None."""
    prefix = str(folder).removeprefix("gs://") + "/"
    with reading(folder), contextlib.suppress(FileNotFoundError):
        entries = [entry for entry in client().ls(str(folder), detail=True) if entry["name"].startswith(prefix)]
        return {entry["name"].removeprefix(prefix): entry.get("generation") for entry in entries}
    return {}


def extend(path: Remote, part: Remote, content: bytes) -> None:
    """Append `content` to an object, and upload only the new bytes.

    The bytes go to the temporary object `part`, which the store then joins to the end of `path`.
    """
    try:
        before = client().info(str(path))
    except FileNotFoundError:
        write(path, content)
        return
    write(part, content)
    bucket, key = _split(path)
    request = {
        "sourceObjects": [{"name": key}, {"name": _split(part)[1]}],
        "destination": {"contentType": "text/plain"},
    }
    # Without ifGenerationMatch, a request that is retried because its answer was lost would append the part twice.
    try:
        client().call("POST", "b/{}/o/{}/compose", bucket, key, json=request, ifGenerationMatch=before["generation"])
    except FileExistsError:
        if client().info(str(path))["size"] != before["size"] + len(content):
            raise
    remove(part)


def _split(path: Remote) -> tuple[str, str]:
    """Return the bucket's name and the object's key."""
    bucket, _, key = str(path).removeprefix("gs://").partition("/")
    return bucket, key
