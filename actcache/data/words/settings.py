"""The defaults of `actcache words`, which the command line shows."""

from dataclasses import dataclass

from actcache.runtime.errors import require_positive

TOP_WORDS = 12_700
PER_WORD = 100
CONTEXT_WORDS = 32
SEED = 0


@dataclass(frozen=True)
class GenerateSettings:
    base_url: str
    model: str
    max_requests: int
    """This run's budget. Requests that fail or are rate-limited count too."""
    per_word: int = PER_WORD
    per_request: int = 20
    concurrency: int = 8
    key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the key. A local server may need none."""

    def __post_init__(self) -> None:
        require_positive(
            max_requests=self.max_requests,
            per_word=self.per_word,
            per_request=self.per_request,
            concurrency=self.concurrency,
        )
