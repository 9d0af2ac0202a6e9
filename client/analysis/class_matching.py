"""Matching the user's names for classes with a model's."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from shoal.client.errors import ShoalError
from shoal.client.inputs.table_columns import in_words

SHOWN_NAMES = 4
_WORDNET_ID = re.compile(r"n\d{8}")


class ClassMatcher:
    """Letter case, accents, spaces, dashes and underscores do not count, unless two classes differ
    only in those. A class also goes by each of its synonyms, as in "tench, Tinca tinca".
    """

    def __init__(self, names: Sequence[str], in_class_order: bool) -> None:
        """If `names` are all of the model's in their order, a class also goes by its number."""
        self.names, self._exact = names, set(names)
        self._by_index = names if in_class_order else ()
        spellings = [(synonym, name) for name in names for synonym in name.split(",")]
        spellings += ((name.removeprefix("class_"), name) for name in names)
        # An earlier class wins a synonym, and a whole name wins over a synonym.
        self._by_folded = {_folded(text): name for text, name in reversed(spellings)}
        self._by_folded |= {_folded(name): name for name in reversed(names)}
        self._by_folded.pop("", None)

    def match(self, text: str, may_be_index: bool = False) -> str | None:
        """Return the model's name for a class, or None if it has no such class."""
        if text in self._exact:
            return text
        if name := self._by_folded.get(_folded(text)):
            return name
        if may_be_index and text.isdecimal() and len(text) < 10 and int(text) < len(self._by_index):
            return self._by_index[int(text)]
        return self._of_imagenet(text[:9]) if _WORDNET_ID.match(text) else None

    def mismatch(self, true_classes: Iterable[str], origin: str, advice: str) -> ShoalError:
        true, own = (
            in_words(list(dict.fromkeys(names)), SHOWN_NAMES)
            for names in (true_classes, self.names)
        )
        return ShoalError(
            f"no true class matches the model's names: {origin} {true}, and the "
            f"model has {own}.\n{advice}"
        )

    def _of_imagenet(self, wordnet_id: str) -> str | None:
        ids, lemmas = _imagenet()
        synonyms = [_folded(word) for word in lemmas.get(wordnet_id, "").split(",")]
        # ImageNet has two cranes, and a cardigan beside a Cardigan, so the position decides.
        if len(self._by_index) == len(ids) and wordnet_id in ids:
            name = self._by_index[ids[wordnet_id]]
            if _folded(name).startswith(synonyms[0]):
                return name
        return next(filter(None, map(self._by_folded.get, synonyms)), None)


def _folded(name: str) -> str:
    letters = (c for c in unicodedata.normalize("NFKD", name) if not "\u0300" <= c <= "\u036f")
    return re.sub(r"[\s_-]+|\.$", "", "".join(letters)).casefold()


@cache
def _imagenet() -> tuple[dict[str, int], dict[str, str]]:
    """Return two dicts keyed by WordNet id: the ImageNet-1k class index, and the class's names.

    They are read from timm's data files, since importing timm would take seconds.
    """
    package = find_spec("timm")
    assert package and package.origin
    folder = Path(package.origin).parent / "data" / "_info"
    ids = (folder / "imagenet_synsets.txt").read_text("utf-8").split()
    lines = (folder / "imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines()
    return {id: index for index, id in enumerate(ids)}, {line[:9]: line[10:] for line in lines}
