"""GGUF files on the hub, whose headers are read before their weights are downloaded."""

import dataclasses
import functools
import glob
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub import utils as http
from huggingface_hub.file_download import repo_folder_name

from ..._native import FormatError
from ..model.errors import explaining_failure
from ..model.hub import find_file, settle_revision
from .header import Gguf, join_shards, parse, read_gguf, shard_paths

_LISTING_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Repository:
    """One commit of one."""

    name: str
    commit: str
    files: list[str]
    arguments: dict[str, Any] = dataclasses.field(repr=False)  # The hub's, less the subfolder.
    is_offline: bool = False

    def read(self, file: str) -> Gguf:
        """The model that `file` holds or is a shard of, from the cache if all of it is there."""
        snapshot = os.path.join(_cache_of(self.name, self.arguments), "snapshots", self.commit)
        path = os.path.join(snapshot, file)
        is_cached = all(map(os.path.isfile, shard_paths(path)))
        if self.is_offline or (is_cached and not self.arguments.get("force_download")):
            return read_gguf(path)
        with explaining_failure(self.name):
            found = join_shards(f"{self.name}/{file}", self._read_header)
        return RemoteGguf(found.name, found.paths, found.metadata, found.tensors, self)

    def download(self, paths: tuple[str, ...]) -> Gguf:
        at_commit = self.arguments | {"revision": self.commit}
        with explaining_failure(self.name):
            settle_revision(self.name, self.arguments)  # Records the branch's commit, for offline.
            local = {path: find_file(self.name, self._file_of(path), **at_commit) for path in paths}
        for path, copy in local.items():
            if copy is None:
                raise FormatError(f"cannot download {path} from the hub")
        return read_gguf(str(local[paths[0]]))

    def _file_of(self, path: str) -> str:
        return path.removeprefix(f"{self.name}/")

    def _read_header(self, path: str) -> Gguf:
        if self._file_of(path) not in self.files:
            raise FormatError(f"cannot find the GGUF file {path}")
        url = huggingface_hub.hf_hub_url(self.name, self._file_of(path), revision=self.commit)
        token = self.arguments.get("token")
        size_bytes = huggingface_hub.get_hf_file_metadata(url, token=token).size
        if size_bytes is None:
            raise FormatError(f"the hub does not give the size of {path}")
        return parse(path, size_bytes, functools.partial(_read_range, url, token))


@dataclasses.dataclass(frozen=True, eq=False)
class RemoteGguf(Gguf):
    """Its paths are the repository's name and then each file's, and are not on this machine."""

    repository: Repository = dataclasses.field(repr=False)


def on_hub(name: str, arguments: dict[str, Any]) -> Repository:
    info = huggingface_hub.HfApi().model_info(
        name,
        revision=arguments.get("revision"),
        token=arguments.get("token"),
        timeout=_LISTING_SECONDS,
    )
    return Repository(
        name, str(info.sha), [each.rfilename for each in info.siblings or []], arguments
    )


def in_cache(name: str, arguments: dict[str, Any]) -> Repository:
    """With only the files that have been downloaded."""
    cache = _cache_of(name, arguments)
    revision = str(arguments.get("revision") or "main")
    branch = Path(cache, "refs", revision)
    commit = branch.read_text().strip() if branch.is_file() else revision
    files = glob.glob("**", root_dir=os.path.join(cache, "snapshots", commit), recursive=True)
    return Repository(name, commit, files, arguments, is_offline=True)


def _cache_of(name: str, arguments: dict[str, Any]) -> str:
    root = os.path.expanduser(arguments.get("cache_dir") or constants.HF_HUB_CACHE)
    return os.path.join(root, repo_folder_name(repo_id=name, repo_type="model"))


def _read_range(url: str, token: Any, offset: int, count: int) -> bytes:
    headers = http.build_hf_headers(token=token)
    headers |= {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with http.http_stream_backoff("GET", url, headers=headers, timeout=timeout) as response:
        http.hf_raise_for_status(response)
        start = 0 if response.status_code == 206 else offset  # A mirror may ignore the range.
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= start + count:
                break
    return bytes(data[start : start + count])
