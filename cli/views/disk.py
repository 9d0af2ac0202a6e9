"""Disk use, formatted for the terminal. All of it fits 80 columns."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.text import Text

from shoal.client import CachedModel, Cleaning, DiskUsage, Removable, StoreItem, StoreUsage

from .results import counted, table_of, when
from .terminal import plain

# How many items of each kind in the store are listed. `--json` has them all.
SHOWN_ITEMS = 8


def usage_report(usage: DiskUsage) -> RenderableType:
    size = usage.thumbnails + sum(model.size for model in usage.cache)
    title = f"Model cache: {decimal(size)} of {decimal(usage.cache_limit)}"
    parts: list[RenderableType] = [
        Text.assemble(plain(title, "bold"), plain(f", in {usage.cache_folder}"))
    ]
    if usage.cache:
        parts.append(_cache_table(usage.cache))
    if usage.thumbnails:
        parts.append(plain(f"Thumbnails: {decimal(usage.thumbnails)}"))
    if usage.leftovers:
        parts.append(plain(f"Left by killed commands or an upgrade: {decimal(usage.leftovers)}"))
    removable = usage.store.removable
    unused_models = sum(model.size for model in usage.cache if not model.in_use)
    if unused := usage.leftovers + usage.thumbnails + unused_models:
        removable = [Removable("the cache, where not in use", unused, "shoal clean"), *removable]
    return Group(*parts, "", *_store_parts(usage.store), *_advice("To free space:", removable))


def cleaning_report(cleaning: Cleaning) -> RenderableType:
    verb = "Would remove" if cleaning.dry_run else "Removed"
    what = [counted(len(cleaning.removed), "cached model")] if cleaning.removed else []
    if cleaning.thumbnails:
        what.append("the thumbnails")
    if cleaning.leftovers:
        what.append("the leftovers of earlier commands")
    summary = f"{verb} {' and '.join(what)}: {decimal(cleaning.freed)}."
    parts: list[RenderableType] = [plain(summary if what else "Nothing to remove.", "bold")]
    if cleaning.removed:
        parts.append(_cache_table(cleaning.removed))
    if cleaning.in_use:
        names = ", ".join(model.name for model in cleaning.in_use)
        parts.append(plain(f"Kept, since a command is using them: {names}."))
    heading = "The store was left as it is. To free space there:"
    return Group(*parts, *_advice(heading, cleaning.removable))


def _cache_table(models: list[CachedModel]) -> RenderableType:
    rows = (
        (
            model.name,
            model.precision,
            model.engine,
            decimal(model.size),
            plain("in use", "green") if model.in_use else when(model.used_at),
        )
        for model in models
    )
    return table_of(("model~", "precision", "engine", "size>", "last used"), rows, "")


def _store_parts(store: StoreUsage) -> Iterator[RenderableType]:
    if store.size is None or store.stored is None:
        cause = (store.problem or "").partition("\n")[0]
        yield Text.assemble(plain("Store:", "bold"), plain(f" not measured, since {cause}"))
        return
    title = plain(f"Store: {decimal(store.size)}", "bold")
    yield Text.assemble(title, plain(f"; {decimal(store.stored)} with its replicas"))
    groups = {
        "Files": (store.files, store.totals["files"]),
        "Added models": (store.models, store.totals["models"]),
        "Jobs": (store.jobs, store.totals["jobs"]),
        "Trainings": (store.trainings, store.totals["trainings"]),
        "Served models": (store.served, store.totals["served"]),
    }
    rows = [row for title, group in groups.items() for row in _group_rows(title, *group)]
    if rows:
        yield table_of(("name~", "id", "state", "size>", "not shared>"), rows, "")
    if store.shared:
        size = decimal(store.shared)
        yield plain(f"Shared: {size}, which is freed once all that need it are removed.")
    if store.quarantined:
        shares = ", ".join(f"{decimal(size)} on {name}" for name, size in store.quarantined.items())
        yield plain(f"In quarantine, for up to a day: {shares}", "yellow")


def _group_rows(title: str, items: list[StoreItem], size: int) -> Iterator[tuple[str | Text, ...]]:
    if items:
        yield plain(title, "bold"), "", "", plain(decimal(size), "bold"), ""
    for store_item in items[:SHOWN_ITEMS]:
        sizes = decimal(store_item.size), decimal(store_item.unshared)
        yield f"  {store_item.name}", store_item.id or "", store_item.state or "", *sizes
    if len(items) > SHOWN_ITEMS:
        yield (plain(f"  and {len(items) - SHOWN_ITEMS:,} more", "dim"),)


def _advice(heading: str, removable: list[Removable]) -> Iterator[RenderableType]:
    if removable:
        rows = ((plain(r.command, "cyan"), r.what, decimal(r.size)) for r in removable)
        yield from (
            "",
            plain(heading, "bold"),
            table_of(("command", "removes~", "frees>"), rows, ""),
        )
