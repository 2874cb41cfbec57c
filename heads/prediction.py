"""Put a file of questions to a head."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from actcache.data.sources import Data
from actcache.heads.datasets import open_questions, read_queries
from actcache.heads.head import ASKING_HELP, Head
from actcache.heads.loading import load
from actcache.heads.reading import Edit
from actcache.heads.settings import N_PERMUTATIONS
from actcache.runtime.folders import Location
from actcache.runtime.options import checks_options, with_help
from actcache.runtime.scratch import scratch_folder


@checks_options
@with_help(asking=ASKING_HELP)
def predict_file(
    head: Head | Location,
    data: Data,
    n_permutations: int = N_PERMUTATIONS,
    *,
    strict: bool = False,
    temperature: float | Mapping[str, float] | None = None,
    edit: Edit | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield what `Head.predict` gives for each record, with the record's `id`.

    Args:
        head: A head, or its folder.
        data: A file or records, each with a state and a `question` or `questions`. They need no labels.
        {asking}

    Example:
        >>> for result in actcache.heads.predict_file("runs/head", "test.jsonl"):
        ...     print(result["id"], result["answers"])
    """
    with scratch_folder() as scratch:
        queries = read_queries(open_questions(data), scratch, labelled=False)
        requests = [list(of_record) for _, of_record in groupby(queries, lambda query: query.source)]
        results = load(head).answer(requests, n_permutations, strict=strict, temperature=temperature, edit=edit)
        for request, result in zip(requests, results, strict=True):
            yield {"id": request[0].record_id} | result
