"""`shoal disk` and `shoal clean`: what takes the space, and removing what can be made again."""

import os
import re
import time
from dataclasses import replace

from shoal.actors.deployment.folders import cache_folder
from shoal.client.durations import age_s
from shoal.client.errors import ShoalError
from shoal.client.folders import cache_limit_bytes
from shoal.client.scratch import remove_abandoned_scratch
from shoal.client.store.usage import measure_store
from shoal.client.transport.connection import Connect
from shoal.vision.loaders.model_spec import SHORT_NAMES
from shoal.vision.prepare import eviction
from shoal.vision.prepare.cache import read_manifest
from shoal.vision.prepare.eviction import StoredEntry
from shoal.vision.prepare.thumbnail_cache import remove_thumbnails, thumbnail_bytes
from shoal.vision.records import PreparedModel

from .disk_results import CachedModel, Cleaning, DiskUsage, StoreUsage

_SHORT_BY_FULL_NAME = {full: short for short, full in SHORT_NAMES.items()}


def disk_usage(connect: Connect) -> DiskUsage:
    cache, limit_bytes = cache_folder(), cache_limit_bytes()
    return DiskUsage(
        cache=[_described(entry) for entry in reversed(eviction.list_entries(cache))],
        store=_store_usage(connect),
        cache_folder=str(cache),
        cache_limit=limit_bytes,
        leftovers=_remove_leftovers(dry_run=True),
        thumbnails=thumbnail_bytes(cache),
    )


def clean(connect: Connect, older_than: str | float | None, dry_run: bool) -> Cleaning:
    least_age_s, now = age_s(older_than), time.time()
    removed, in_use = [], []
    for entry in eviction.list_entries(cache_folder()):
        if least_age_s and now - entry.used_at < least_age_s:
            continue
        model = _described(entry)
        if model.in_use or not (dry_run or _evict(entry)):
            in_use.append(replace(model, in_use=True))
        else:
            removed.append(model)
    leftovers = _remove_leftovers(dry_run)
    thumbnails = remove_thumbnails(cache_folder(), now - (least_age_s or 0), dry_run)
    return Cleaning(
        dry_run=dry_run,
        freed=leftovers + thumbnails + sum(model.size for model in removed),
        removed=removed,
        leftovers=leftovers,
        in_use=in_use,
        removable=_store_usage(connect).removable,
        thumbnails=thumbnails,
    )


def _evict(entry: StoredEntry) -> bool:
    try:
        return eviction.evict(entry)
    except OSError as error:
        raise ShoalError(f"cannot remove {entry.folder}: {error.strerror}") from error


def _remove_leftovers(dry_run: bool) -> int:
    return eviction.remove_leftovers(cache_folder(), dry_run) + remove_abandoned_scratch(dry_run)


def _store_usage(connect: Connect) -> StoreUsage:
    try:
        with connect() as connection:
            return measure_store(connection)
    except ShoalError as error:
        return StoreUsage(problem=str(error))


def _described(entry: StoredEntry) -> CachedModel:
    manifest = read_manifest(entry.folder)
    model = manifest.model if manifest else None
    return CachedModel(
        name=_name_of(model) if model else "(damaged, or from a newer Shoal)",
        precision=model.precision if model else "",
        engine=model.engine if model else "",
        size=entry.size_bytes,
        used_at=entry.used_at,
        in_use=eviction.is_in_use(entry),
        path=str(entry.folder),
    )


def _name_of(model: PreparedModel) -> str:
    """The model as a user would type it, with whatever sets this conversion apart."""
    source = model.source
    file = os.path.basename(os.fsdecode(source.file or b""))
    if re.fullmatch("[0-9a-f]{64}", file):  # as release 0.1.0 named the weights that it fetched
        file = "an added model"
    architecture = source.name
    if source.library in ("timm", "torchvision"):
        architecture = _SHORT_BY_FULL_NAME.get(source.name, f"{source.library}:{source.name}")
    name = f"{file} ({architecture})" if file and architecture else file or architecture
    if source.revision:
        name += f"@{source.revision[:7]}"
    if model.is_zero_shot:
        return f"{name}, {model.classes:,} classes"
    if size := source.overrides.size:
        name += f", {size[0]} x {size[1]}"
    return f"{name}, embeddings" if source.embeddings else name
