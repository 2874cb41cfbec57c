"""The README.md of a cache, a lens or a head, which the Hugging Face Hub shows as its card."""

import json

from actcache.runtime.folders import Folder

CARD_FILE = "README.md"
MARK = "<!-- actcache wrote this card, and rewrites it with the folder. Remove this line to keep your own edits. -->"


def write_card(folder: Folder, title: str, facts: dict[str, object], opener: str, contents: str) -> None:
    """The facts go in as indented JSON, where no name can be taken for markup."""
    if folder.has(CARD_FILE) and MARK.encode() not in folder.read(CARD_FILE):
        return
    listed = "\n".join(f"    {name}: {json.dumps(value)}" for name, value in facts.items())
    usage = f'```python\nimport actcache\n\nactcache.{opener}("hf://datasets/OWNER/NAME")\n```'
    front_matter = "---\ntags:\n- actcache\n- interpretability\n---"
    parts = front_matter, MARK, f"# {title}", listed, usage, contents
    folder.write(CARD_FILE, ("\n\n".join(parts) + "\n").encode())
