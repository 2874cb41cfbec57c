"""A folder of files under one JSON record, which is written last and holds their digests.

So a lens or a head is whole or absent, and a damaged file is found when it is read.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from actcache.runtime.errors import ActcacheError, DamageError
from actcache.runtime.folders import Folder
from actcache.runtime.hashes import digest, digest_json
from actcache.runtime.ranks import Ranks


@dataclass(frozen=True)
class Sealed:
    folder: Folder
    fields: dict[str, Any]

    @classmethod
    def write(
        cls,
        folder: Folder,
        record: str,
        version: int,
        fields: dict[str, Any],
        files: Iterable[tuple[str, bytes]],
        ranks: Ranks | None = None,
    ) -> None:
        """Each of `ranks` brings some of the files."""
        ranks = ranks or Ranks()
        digests, outdated = {}, set()
        with suppress(ActcacheError, FileNotFoundError):
            outdated = set(cls.open(folder, record, version).fields["files"])
        for name, content in files:
            folder.write(name, content)
            digests[name] = digest(content)
        digests = {name: value for share in ranks.gather(digests) for name, value in share.items()}
        if not ranks.leads:
            return
        if ranks.size > 1 and not digests.keys() <= set(folder.names()):
            raise ActcacheError(f"{folder} is not the same folder for every rank; use a shared file system or a URL")
        fields = fields | {"files": digests}
        folder.write_json(record, {"format_version": version, "checksum": digest_json(fields), **fields})
        for name in outdated.intersection(folder.names()).difference(digests):
            folder.remove(name)

    @classmethod
    def open(cls, folder: Folder, record: str, version: int) -> "Sealed":
        try:
            fields = dict(folder.read_json(record))
            found, checksum = fields.pop("format_version"), fields.pop("checksum")
        except (ValueError, KeyError, TypeError):
            raise _damaged(folder, record) from None
        if found != version:
            raise ActcacheError(f"{folder} has format version {found}, not {version}; upgrade actcache")
        if checksum != digest_json(fields):
            raise _damaged(folder, record)
        return cls(folder, fields)

    def read(self, name: str) -> bytes:
        if (
            "/" in name
            or not self.folder.has(name)
            or digest(content := self.folder.read(name)) != self.fields["files"].get(name)
        ):
            raise _damaged(self.folder, name)
        return content


def _damaged(folder: Folder, name: str) -> DamageError:
    return DamageError(f"{folder}/{name} is missing or damaged", "copy or make it again")
