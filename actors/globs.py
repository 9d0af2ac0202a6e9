"""Globs, as a shell reads them; and whatever lies below a match matches too."""

import fnmatch


class Pattern:
    """Matched one name at a time. A place is the number of parts matched so far."""

    def __init__(self, parts: list[str], sees_hidden: bool = False) -> None:
        self.end = len(parts)
        self._parts = [*parts, "**"]
        self._sees_hidden = sees_hidden

    def step(self, places: set[int], name: str) -> set[int]:
        reached = set()
        for start in places:
            for place, part in enumerate(self._parts[start:], start):
                is_visible = self._sees_hidden or part.startswith(".") or not name.startswith(".")
                if is_visible and fnmatch.fnmatchcase(name, part):
                    reached.add(place if part == "**" else place + 1)
                if part != "**":  # which may also match nothing
                    break
        return reached

    def matches(self, path: str) -> bool:
        return self.end in self._places_after(path)

    def reaches_into(self, folder: str) -> bool:
        """Whether something in it could match."""
        return bool(self._places_after(folder))

    def _places_after(self, path: str) -> set[int]:
        places = {0}
        for name in path.split("/"):
            places = self.step(places, name)
        return places
