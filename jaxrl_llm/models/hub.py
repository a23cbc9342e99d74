"""Downloading a model from the Hugging Face hub, file by file and all at one commit.

The hub's listing of a repository is never asked for, because a mirror's listing may be out of step with its files.
"""

import contextlib
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxrl_llm.errors import ConfigError, missing_path, summary

# A model, an adapter and a bare tokenizer each have one of these files. The first that exists is called the anchor,
# and all other files are downloaded from the anchor's commit.
_ANCHORS = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json")
# A multimodal model's processor reads these files. An export of the whole model copies them.
PROCESSOR_TEMPLATE = "chat_template.json"
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    PROCESSOR_TEMPLATE,
)
_SMALL_FILES = (
    *_ANCHORS,
    *("generation_config.json", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", "additional_chat_templates/tool_use.jinja"),
    *PROCESSOR_FILES,
)
_THREADS = 8


def small_files(name: str, revision: str | None) -> Path:
    """Return the cache's folder with the model's config and tokenizer files. The folder is named after their commit.

    If the hub cannot be asked, the commit is the one that `revision` meant when it was last downloaded.
    """
    from huggingface_hub.utils import disable_progress_bars

    try:
        anchor, commit = _resolve(name, revision)
    except Exception as error:  # The hub's client raises many types of exception, including its HTTP library's.
        if cached := cached_file(name, revision, _ANCHORS):
            return cached.parent
        raise ConfigError(
            f"{missing_path('model', name)} The Hugging Face hub did not supply it either ({summary(error)}). "
            "Check the name and revision, or log in with `hf auth login`."
        ) from None
    with disable_progress_bars():
        _download_all(name, commit, [file for file in _SMALL_FILES if file != anchor])
        # The anchor comes last, so that an interrupted download is not mistaken for a complete one offline.
        path = _download(name, commit, anchor)
        _download(name, revision, anchor)  # This records in the cache which commit the branch or tag points to.
    if path is None:
        raise _not_served(name, commit, anchor)
    return path.parent


def first_file(name: str, commit: str, files: Sequence[str]) -> Path:
    """Return the first of `files` that the model has. A file in the cache is taken without asking the hub."""
    if cached := cached_file(name, commit, files):
        return cached
    with _progress_bars():
        for file in files:
            if path := _download(name, commit, file):
                return path
    raise _not_served(name, commit, " or ".join(files))


def require_files(name: str, commit: str, files: Sequence[str]) -> None:
    """Download every one of `files` into the commit's folder, or raise if the model lacks one."""
    with _progress_bars():
        paths = _download_all(name, commit, files)
    for file, path in zip(files, paths, strict=True):
        if path is None:
            raise _not_served(name, commit, file)


def cached_file(name: str, revision: str | None, files: Sequence[str]) -> Path | None:
    """Return the first of `files` that has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # The name is not valid on the hub.
        for file in files:
            if isinstance(path := try_to_load_from_cache(name, file, revision=revision), str):
                return Path(path)
    return None


def _resolve(name: str, revision: str | None) -> tuple[str, str]:
    """Ask the hub which anchor the repository has, and which commit that file comes from."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    absences = []
    for anchor in _ANCHORS:
        url = hf_hub_url(name, anchor, revision=revision)
        try:
            commit = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash
        except Exception as error:
            if not _is_absence(error):
                raise
            absences.append(error)
            continue
        if commit is None:
            raise OSError(f"the answer for {url} names no commit")
        return anchor, commit
    raise absences[0]


def _download_all(name: str, commit: str, files: Sequence[str]) -> list[Path | None]:
    """Download files in parallel, and return what `_download` returns for each."""
    with ThreadPoolExecutor(_THREADS, "download") as pool:
        return list(pool.map(lambda file: _download(name, commit, file), files))


def _download(name: str, revision: str | None, file: str) -> Path | None:
    """Return the path of a downloaded file, or None if the hub says that there is no such file.

    Any other failure raises, so that a chat template that failed to download is not mistaken for a missing template.
    """
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:
        cause = error.__cause__ or error
        if _is_absence(error) or _is_absence(cause):
            return None
        raise ConfigError(
            f"{file} of model {name!r} is not in the cache, and could not be downloaded ({summary(cause)}). "
            "Check the connection and the free space in HF_HOME, then try again."
        ) from None


def _is_absence(error: BaseException) -> bool:
    """Return whether the answer means that a file does not exist. The hub says so with 404, some mirrors with 403."""
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

    if isinstance(error, RepositoryNotFoundError | RevisionNotFoundError):  # A gated model raises the first.
        return False
    return isinstance(error, HfHubHTTPError) and error.response.status_code in (403, 404)


def _progress_bars() -> contextlib.AbstractContextManager[object]:
    """Allow progress bars on a terminal only."""
    from huggingface_hub.utils import disable_progress_bars

    return contextlib.nullcontext() if sys.stderr.isatty() else disable_progress_bars()


def _not_served(name: str, commit: str, file: str) -> ConfigError:
    """Return the error for a file that the hub does not have."""
    return ConfigError(
        f"The Hugging Face hub has no {file} for model {name!r} at commit {commit[:7]}. "
        "Name a model or a revision whose weights are in safetensors, or a local folder."
    )
