"""The one checksummed record: JSON fields with a format version and a digest of themselves.

A cache's groups hold one. So do a lens and a head, where it also has the digests of the files beside it, so that a
damaged file is found when it is read.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from actcache.runtime.drafts import finish_publishing
from actcache.runtime.errors import ActcacheError, DamageError
from actcache.runtime.folders import Folder
from actcache.runtime.hashes import digest, digest_json
from actcache.runtime.outputs import Draft
from actcache.runtime.ranks import Ranks


def seal(fields: dict[str, Any], version: int) -> dict[str, Any]:
    return {"format_version": version, "checksum": digest_json(fields), **fields}


def unseal(record: dict[str, Any], newest_version: int, owner: Folder) -> tuple[dict[str, Any], int]:
    """A record's fields and its format version. Raises ValueError, KeyError or TypeError if it is damaged."""
    fields = dict(record)
    version = fields.pop("format_version")
    checksum = fields.pop("checksum")
    if version > newest_version:
        raise ActcacheError(f"{owner} has format version {version}, and this reads {newest_version}; upgrade actcache")
    if version < 1 or checksum != digest_json(fields):
        raise ValueError("its checksum does not match")
    return fields, version


def publish_sealed(
    draft: Draft,
    version: int,
    fields: dict[str, Any],
    names: Sequence[str],
    ranks: Ranks | None = None,
    outdated: Sequence[str] = (),
) -> None:
    """Publish the draft's files `names` under a record of `fields`. Each of `ranks` may have written some of them."""
    ranks = ranks or Ranks()
    known: dict[str, str] = {}
    for share in ranks.gather(draft.digests):
        known |= share
    if not ranks.is_first:
        return
    digests = {}
    for name in names:
        written_now = name in known and draft.has(name)
        digests[name] = known[name] if written_now else digest(draft.read(name))
    draft.publish(names, seal(fields | {"files": digests}, version), outdated)


@dataclass(frozen=True)
class Sealed:
    """A folder of files under a checksummed record."""

    folder: Folder
    fields: dict[str, Any]
    version: int

    @classmethod
    def find(cls, folder: Folder, record: str, newest_version: int) -> "Sealed | None":
        """None if the folder has no such record."""
        finish_publishing(folder, record)
        if not folder.has(record):
            return None
        try:
            fields, version = unseal(folder.read_json(record), newest_version, folder)
        except (ValueError, KeyError, TypeError):
            raise _damaged(folder, record) from None
        return cls(folder, fields, version)

    def read(self, name: str) -> bytes:
        if "/" in name or not self.folder.has(name):
            raise _damaged(self.folder, name)
        content = self.folder.read(name)
        if digest(content) != self.fields["files"].get(name):
            raise _damaged(self.folder, name)
        return content


def _damaged(folder: Folder, name: str) -> DamageError:
    return DamageError(f"{folder}/{name} is missing or damaged", "copy or make it again")
