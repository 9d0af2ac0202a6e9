"""Saying how a run or a job differs from the one before."""


def reuse_in_words(
    resumed: int = 0, new: int = 0, changed: int = 0, retried: int = 0, dropped: int = 0
) -> str:
    counts = {"kept": resumed, "new": new, "changed": changed, "tried again": retried}
    return ", ".join(f"{count:,} {word}" for word, count in (counts | {"gone": dropped}).items())
