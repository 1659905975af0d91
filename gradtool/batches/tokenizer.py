"""Finds a tokenizer, and decodes token ids. It reads only tokenizer.json, so no tokenizer's code runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from glob import escape, glob
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from gradtool.batches.saved import SavedBatch
from gradtool.errors import DumpError, UsageError
from gradtool.names import natural_key, some_of

_FILE = "tokenizer.json"
_EXTRA = 'needs the `tokenizer` extra. In your clone of gradtool: pip install ".[tokenizer]"'


class Tokenizer:
    def __init__(self, path: str) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise UsageError(f"showing a batch's text {_EXTRA}") from error
        try:
            self.path, self._tokenizer = path, tokenizers.Tokenizer.from_file(path)
        except Exception as error:  # tokenizers raises a bare Exception
            raise DumpError(path, f"is not a {_FILE}: {error}") from error

    def __len__(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def knows(self, token: int) -> bool:
        return 0 <= token < 1 << 32 and self._tokenizer.id_to_token(token) is not None

    def text_of(self, tokens: Sequence[int]) -> str:
        """Decodes the tokens. An unknown id is shown as `<id N>`, where `tokenizers` would drop it."""
        return "".join(
            self._tokenizer.decode(list(run), skip_special_tokens=False)
            if is_known
            else "".join(f"<id {token}>" for token in run)
            for is_known, run in groupby(tokens, self.knows)
        )


def named_tokenizer(name: str) -> Tokenizer:
    """Loads the tokenizer from a file, a folder, or a name on the Hugging Face Hub."""
    if os.path.isfile(name):
        return Tokenizer(name)
    if os.path.isdir(name):
        if not (found := _files_in(name)):
            raise DumpError(
                name, f"holds no {_FILE}; AutoTokenizer.from_pretrained(...).save_pretrained writes one"
            )
        return Tokenizer(found[0])
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise UsageError(f"loading a tokenizer by name {_EXTRA}") from error
    try:
        path = _cached(name) or hf_hub_download(name, _FILE)
    except Exception as error:  # the error classes differ between releases
        cause = str(error).strip().partition("\n")[0]
        raise DumpError(
            name, f"is not a folder, and the Hugging Face Hub has no {_FILE} under that name: {cause}"
        ) from error
    return Tokenizer(path)


def find_run_tokenizer(batch: SavedBatch, notify: Callable[[str], None]) -> Tokenizer | None:
    """Finds the tokenizer that the run saved, or that its model was loaded with. It downloads nothing."""
    run = Path(os.path.abspath(batch.path)).parent.parent
    places = (
        _files_in(place) if os.path.isdir(place) else [_cached(place)]
        for place in (str(run), *batch.tokenizer_places)
    )
    try:
        if path := next(filter(None, chain.from_iterable(places)), None):
            return Tokenizer(path)
        # A tokenizer that is only near the run may be another run's, so it must fit the model's embedding.
        near = {Path(path).read_bytes(): path for path in reversed(_files_in(str(run.parent), depth=2))}
        fitting = [
            tokenizer
            for tokenizer in map(Tokenizer, near.values())
            if len(tokenizer) <= batch.vocabulary < 2 * len(tokenizer)
        ]
    except (UsageError, DumpError, OSError) as error:
        notify(str(error))
        return None
    if len(fitting) > 1:
        paths = some_of(sorted(tokenizer.path for tokenizer in fitting), 3)
        notify(f"several tokenizers fit this run ({paths}); choose one with --tokenizer")
    return fitting[0] if len(fitting) == 1 else None


def _files_in(folder: str, depth: int = 1) -> list[str]:
    """The tokenizer files in the folder, or else in its subfolders, with the last checkpoint first."""
    patterns = (os.path.join(escape(folder), *"*" * level, _FILE) for level in range(depth + 1))
    return sorted(next(filter(None, map(glob, patterns)), []), key=natural_key, reverse=True)


def _cached(name: str) -> str | None:
    """The path of a Hub model's tokenizer file in the local cache, or None."""
    try:
        from huggingface_hub import try_to_load_from_cache

        path: Any = try_to_load_from_cache(name, _FILE)
    except (ImportError, ValueError):  # ValueError: not a valid repository name
        return None
    return path if isinstance(path, str) else None
