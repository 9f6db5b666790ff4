import importlib.util
import json
from pathlib import Path


def decode(tokenizer, ids):
    """The text by the `tokenizers` library, all at once."""
    return tokenizer._vocabulary.decode(ids, skip_special_tokens=True)


def published_template(name):
    """One of the real chat templates that the trl package ships."""
    package = Path(importlib.util.find_spec("trl").origin).parent
    return (package / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def configure(folder, **changes):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
