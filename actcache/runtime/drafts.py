"""Replace a result of many files as if in one step, and keep unfinished work for a later run.

    FOLDER/.actcache/RECORD/JOB/...        the draft: checkpoints, and the new files as they are finished
    FOLDER/.actcache/RECORD/commit.json    written when the draft is whole: what to move, and what that outdates

Until the commit exists, the old result is untouched. Once it does, whoever opens the folder next can finish the
moves. So a kill or a full disk leaves the old result or the new one. RECORD is the file that marks the result, such
as `lens.json`, and JOB is a digest of all that decides it, so that only the same job goes on from a draft.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from actcache.runtime.errors import DamageError
from actcache.runtime.folders import Folder

WORK_FOLDER = ".actcache"
COMMIT_FILE = "commit.json"


def draft_folder(folder: Folder, record: str, job: str) -> Folder:
    return folder / WORK_FOLDER / record / job


def publish(folder: Folder, record: str, job: str, names: Sequence[str], outdated: Sequence[str]) -> None:
    """Move `names`, and last the record, from the draft into the folder. Then remove `outdated`, and every draft."""
    moved = [*names, record]
    commit = {"job": job, "moved": moved, "outdated": sorted(set(outdated).difference(moved))}
    (folder / WORK_FOLDER / record).write_json(COMMIT_FILE, commit)
    finish_publishing(folder, record)


def finish_publishing(folder: Folder, record: str) -> None:
    """Carry out a commit, if there is one. Any step may be taken twice, or by two processes."""
    work = folder / WORK_FOLDER / record
    if not work.has(COMMIT_FILE):
        return
    try:
        commit = work.read_json(COMMIT_FILE)
        draft = work / commit["job"]
        places = [work, draft]
        places += [(draft / name).parent for name in commit["moved"]]
        places += [(folder / name).parent for name in commit["moved"] + commit["outdated"]]
        # The folder may be a stranger's, and must not reach outside itself.
        if not all(folder.contains(place) for place in places) or ".." in str(commit):
            raise ValueError
    except FileNotFoundError:
        return
    except (ValueError, KeyError, TypeError):
        raise DamageError(f"{work}/{COMMIT_FILE} is damaged", "remove it") from None
    for name in commit["moved"]:
        if draft.has(name):
            with suppress(FileNotFoundError):
                draft.move(name, folder)
    with suppress(FileNotFoundError):
        folder.sync(commit["moved"])
    for name in commit["outdated"]:
        folder.remove(name)
    work.remove(COMMIT_FILE)
    work.parent.remove(record)
    if folder.is_local:
        with suppress(OSError):  # It is not empty.
            Path(work.parent.path).rmdir()
