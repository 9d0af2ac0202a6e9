"""Decides which of the files that a search finds are not inputs, and counts them by reason."""

import fnmatch
import os
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

from shoal.actors.inference.formats import InputFile
from shoal.actors.replication.api.globs import GlobPattern, is_hidden
from shoal.vision.containers.members import ContainerType, container_type
from shoal.vision.images.inputs import IMAGE_SUFFIXES, is_url

HIDDEN = "hidden"
EXCLUDED = "excluded"
REPEATED = "already searched"
EXPORTED = "links that `shoal export` made"
NESTED = "archives or videos within archives"
NO_EXTENSION = "without an extension"
OTHER_EXTENSIONS = "with other extensions"

# Beyond this many reasons, further extensions are counted together.
MAX_REASONS = 100
MAX_EXTENSION_CHARS = 10
SHOWN_REASONS = 8
_HINTS = (
    ({"zip", "tar"}, "to read an archive, name it as an input"),
    ({"video"}, "--videos includes the videos"),
)


class InputFilter:
    """Rejects hidden, excluded and non-image files, and counts them in `skipped`."""

    def __init__(self, exclude: Sequence[str] = (), videos: bool = False) -> None:
        self.skipped: Counter[str] = Counter()
        self._excluded = [_pattern_of(text) for text in exclude if text]
        self._excluded_members = [_pattern_of(text) for text in exclude if "::" in text]
        self._videos, self.has_exclusions = videos, bool(self._excluded)

    def accepts(self, path: str, pattern: str = "") -> bool:
        """Whether a file that a search has found is an input. `pattern` is the search's glob."""
        if path.lower().endswith(IMAGE_SUFFIXES):
            return True
        found = container_type(path)
        # Only a Parquet file's content shows whether it is a data set.
        if found == "parquet" or (found == "video" and self._videos):
            return True
        return bool(found and _asks_for(pattern, path, found)) or self._skip(path)

    def accepts_member(self, name: str) -> bool:
        """Whether a file in an archive is an input. Containers within containers are not."""
        names = (part for part in name.replace("\\", "/").split("/") if part != "..")
        if self.hides("/" + "/".join(names), "/"):
            return False
        return name.lower().endswith(IMAGE_SUFFIXES) or self._skip(name, is_member=True)

    def excludes_member(self, file: InputFile) -> bool:
        """Whether a glob with :: in it matches the end of the path that a member's row has."""
        if not (self._excluded_members and file.listed_path):
            return False
        path = os.fsdecode(file.listed_path)
        names = _names(path.partition("://")[2] if is_url(file.path) else os.path.abspath(path))
        is_excluded = any(_matches_below(pattern, names, 0) for pattern in self._excluded_members)
        self.skipped.update([EXCLUDED] * is_excluded)
        return is_excluded

    def _skip(self, name: str, is_member: bool = False) -> bool:
        stem, extension = os.path.splitext(name.lower())
        if is_member and container_type(name):
            self.skipped[NESTED] += 1
            return False
        if stem.endswith(".tar") and container_type(name):
            extension = f".tar{extension}"
        is_usual = extension.replace(".", "").isalnum() and len(extension) <= MAX_EXTENSION_CHARS
        if not extension:
            self.skipped[NO_EXTENSION] += 1
        elif is_usual and (extension in self.skipped or len(self.skipped) < MAX_REASONS):
            self.skipped[extension] += 1
        else:
            self.skipped[OTHER_EXTENSIONS] += 1
        return False

    def hides(self, path: str, root: str) -> bool:
        """Whether a file that was found below `root` is hidden or excluded, or in such a folder."""
        # The members of a tar archive often begin with "./".
        if any(is_hidden(name) for name in path.removeprefix(root).split("/") if name != "."):
            self.skipped[HIDDEN] += 1
            return True
        return self.excludes(path, root)

    def excludes(self, path: str, root: str | None = None) -> bool:
        """Whether a glob matches the end of the path, or of a folder in it that is below `root`.

        Without a root, the folders that the path names count, and the working folder does not.
        """
        if not self._excluded:
            return False
        if is_url(os.fsencode(path)):
            names, root_depth = _names(path.partition("://")[2].partition("::")[0]), 0
        else:
            root = root if root is not None else "/" if os.path.isabs(path) else "."
            names = _names(os.path.abspath(path))
            common = os.path.commonpath([os.path.abspath(root), os.path.abspath(path)])
            root_depth = len(_names(common))
        is_excluded = any(_matches_below(pattern, names, root_depth) for pattern in self._excluded)
        if is_excluded:
            self.skipped[EXCLUDED] += 1
        return is_excluded


def skipped_in_words(skipped: Mapping[str, int]) -> str:
    """Describe skipped files, such as "12 .mov, 3 hidden". Return "" if there are none."""
    counts = Counter(skipped).most_common()
    words = [f"{count:,} {reason}" for reason, count in counts[:SHOWN_REASONS]]
    if others := sum(count for _, count in counts[SHOWN_REASONS:]):
        words.append(f"{others:,} more")
    types = {container_type(reason) for reason in skipped}
    hints = [hint for found, hint in _HINTS if found & types]
    return "; ".join([", ".join(words), *hints])


def _asks_for(pattern: str, path: str, found: ContainerType) -> bool:
    """Whether a glob names this container itself, and not just a folder that it is in."""
    *folders, last = pattern.split("/")
    if last == "**" or not fnmatch.fnmatchcase(os.path.basename(path), last):
        return False
    if os.path.splitext(last)[1].strip(".*"):
        return True
    # A bare * matches the videos among photos too, and those take --videos.
    depth = sum(name not in ("", ".") for name in path.split("/")[:-1])
    return found != "video" and depth == sum(name not in ("", ".") for name in folders)


def _pattern_of(text: str) -> GlobPattern:
    if is_url(os.fsencode(text)):
        text = text.partition("://")[2]
    elif text.startswith(("./", "../", "~/")):
        text = os.path.abspath(os.path.expanduser(text))
    anywhere = [] if text.startswith("/") else ["**"]
    return GlobPattern([*anywhere, *_names(text)], sees_hidden=True)


def _names(path: str) -> list[str]:
    """The parts of a path, in a form in which letter case and the spelling of accents are lost."""
    return [name for name in unicodedata.normalize("NFC", path).lower().split("/") if name]


def _matches_below(pattern: GlobPattern, names: Sequence[str], root_depth: int) -> bool:
    places = {0}
    for depth, name in enumerate(names):
        places = pattern.step(places, name)
        if depth < root_depth:
            places.discard(pattern.end)
    return pattern.end in places
