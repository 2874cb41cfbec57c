"""The readout and the tokenizer, which caches and lenses both carry so that neither needs the model."""

from typing import TYPE_CHECKING

from actcache.runtime.folders import Folder
from actcache.runtime.hashes import digest
from actcache.store.header import READOUT_FILE, TOKENIZER_FILE, damaged, read_file

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from actcache.store.readout import Readout


def read_readout(folder: Folder, expected: str) -> "Readout":
    from safetensors import SafetensorError

    from actcache.runtime.devices import is_out_of_memory
    from actcache.store.readout import Readout

    content = read_file(folder, READOUT_FILE)
    try:
        readout = Readout.from_bytes(content)
        if readout.digest == expected and readout.matches_reference():
            return readout
    except (SafetensorError, KeyError, TypeError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
    raise damaged(folder, READOUT_FILE, "is damaged")


def read_tokenizer(folder: Folder, expected: str) -> "Tokenizer":
    from tokenizers import Tokenizer

    content = read_file(folder, TOKENIZER_FILE)
    if digest(content) != expected:
        raise damaged(folder, TOKENIZER_FILE, "is damaged")
    return Tokenizer.from_buffer(content)
