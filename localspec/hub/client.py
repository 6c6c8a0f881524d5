"""Lists and downloads a hub repository's files. The hub's own client sends the requests, but cannot resume one."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from localspec.errors import LocalspecError, ModelError
from localspec.hub import progress
from localspec.system import files
from localspec.system.terminal import waiting

_QUIET_SECONDS = 60
_ATTEMPTS = 3
_MAX_PAGES = 50
_CHUNK = 1 << 20
# The hub refuses to send a very large file in answer to one request.
_MAX_RANGE = 10**10
_PARTIAL_CONTENT = 206


class RemoteFile(NamedTuple):
    repository: str
    revision: str
    path: str
    size: int
    version: str  # changes with the content
    sha256: str | None

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class RefusedError(ModelError):
    """The hub answered, and will not give this."""


class _ConnectionError(ModelError):
    pass


def list_files(repository: str, revision: str = "main") -> list[RemoteFile]:
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    # Not list_repo_tree, which retries for half a minute when there is no network.
    url = f"{constants.ENDPOINT}/api/models/{repository}/tree/{quote(revision, safe='')}?recursive=true"
    listed = []
    with _hub_errors(repository), waiting("Asking the hub"):
        for _ in range(_MAX_PAGES):
            response = get_session().get(url, headers=build_hf_headers(), follow_redirects=True, timeout=_QUIET_SECONDS)
            hf_raise_for_status(response)
            listed += [
                RemoteFile(
                    repository, revision, file["path"], file["size"], file["oid"], file.get("lfs", {}).get("oid")
                )
                for file in response.json()
                if file["type"] == "file"
            ]
            if not (url := response.links.get("next", {}).get("url", "")):
                break
    return listed


def staged(remote: RemoteFile, folder: Path) -> Path:
    """Where the bytes gather. The name is ours, so a repository cannot choose where we write."""
    return folder / f"{hashlib.sha256(f'{remote.path} {remote.version}'.encode()).hexdigest()[:24]}.download"


def download(remote: RemoteFile, folder: Path) -> Path:
    """Fetches what `staged` still lacks, and checks the whole."""
    path = staged(remote, folder)
    path.touch()
    with progress.downloading(remote.name, path.stat().st_size, remote.size) as report:
        _complete(remote, path, report)
    if not is_whole(remote, path):
        path.unlink()
        raise ModelError(f"{remote.path} from {remote.repository} arrived damaged, and was deleted. Try again.")
    files.flush(path)
    return path


def is_whole(remote: RemoteFile, path: Path) -> bool:
    return path.stat().st_size == remote.size and (not remote.sha256 or _sha256(path, remote) == remote.sha256)


def _complete(remote: RemoteFile, path: Path, report: Callable[[int], None]) -> None:
    failures = 0
    while (before := path.stat().st_size) < remote.size:
        try:
            _append(remote, path, before, report)
            if path.stat().st_size <= before:
                raise _ConnectionError(f"The hub sends no more of {remote.path}. Try again later.")
        except _ConnectionError:
            failures = 0 if path.stat().st_size > before else failures + 1
            if failures == _ATTEMPTS:
                raise


def _append(remote: RemoteFile, path: Path, start: int, report: Callable[[int], None]) -> None:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    url = hf_hub_url(remote.repository, remote.path, revision=remote.revision)
    last = min(start + _MAX_RANGE, remote.size) - 1
    headers = {**build_hf_headers(), "Accept-Encoding": "identity", "Range": f"bytes={start}-{last}"}
    with (
        _hub_errors(remote.repository),
        get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_QUIET_SECONDS) as response,
    ):
        if response.is_error:
            response.read()
        hf_raise_for_status(response)
        start = start if response.status_code == _PARTIAL_CONTENT else 0
        with path.open("ab" if start else "wb", buffering=0) as file:
            for chunk in response.iter_bytes():
                while chunk:
                    chunk = chunk[file.write(chunk) :]
                if file.tell() > remote.size:
                    return
                report(file.tell())


def _sha256(path: Path, remote: RemoteFile) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file, progress.checking(remote.name, remote.size) as report:
        while chunk := file.read(_CHUNK):
            digest.update(chunk)
            report(file.tell())
    return digest.hexdigest()


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise RefusedError(
            f"{repository} is gated. Accept its terms at {constants.ENDPOINT}/{repository}, then set HF_TOKEN or run "
            "`hf auth login`."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise RefusedError(f"The hub has no {repository}. Check the name; if it is private, set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise RefusedError(f"{repository} has no such branch or commit. Check the URL.") from error
    except errors.OfflineModeIsEnabled as error:
        raise ModelError(f"{repository} is not stored, and HF_HUB_OFFLINE is set. Unset it to download.") from error
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's and plain OSErrors
        if isinstance(error, LocalspecError) or files.is_disk_full(error):
            raise
        if status := getattr(getattr(error, "response", None), "status_code", None):
            way_out = "Check the name, HF_TOKEN and any proxy" if status in (401, 403) else "Try again later"
            raise RefusedError(f"The hub refused {repository} (HTTP {status}). {way_out}.") from error
        why = str(error).partition("\n")[0][:200] or type(error).__name__
        raise _ConnectionError(
            f"Cannot reach {constants.ENDPOINT} for {repository} ({why}). Check the network and run the command "
            "again, which resumes. `localspec list` shows the models that need no network."
        ) from error
