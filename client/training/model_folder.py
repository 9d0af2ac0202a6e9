"""Writing a trained model's folder, and `DIR.shoal/`, from which its training is resumed."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace
from safetensors.numpy import save_file

from shoal.actors.federation.formats.fine_tuning import FORMAT
from shoal.bus import Refused
from shoal.bus.atomic_files import FORMAT_FILE, claim_folder, publish
from shoal.client.errors import ShoalError
from shoal.client.outputs.drafts import draft_folder_in
from shoal.client.run.run_folder import state_path
from shoal.vision.loaders import repository, trained_folder
from shoal.vision.loaders.trained_folder import BASE_FILE, WEIGHTS_FILE, TrainedConfig
from shoal.vision.records import ModelSource

KIND = "Shoal training folder"


def require_free(output: Path) -> None:
    """A training replaces only what an earlier one wrote."""
    if not output.parent.is_dir():
        raise ShoalError(f"cannot write {output}: there is no folder {output.parent}")
    if not os.path.lexists(output):
        return
    if not output.is_dir():
        raise ShoalError(f"cannot write {output}: it is not a folder")
    with suppress(Refused):
        if trained_folder.is_trained(repository.read_config(output)):
            return
    if any(not name.startswith(".") for name in os.listdir(output)):
        raise ShoalError(f"{output} has other files in it.\nChoose a new or empty folder for -o.")


@contextmanager
def training_folder(output: Path) -> Iterator[Path]:
    """Make `DIR.shoal/`, and lock it for this training."""
    path = state_path(output)
    path.mkdir(exist_ok=True)
    if not (path / FORMAT_FILE).exists() and set(os.listdir(path)) - {f"{FORMAT_FILE}.partial"}:
        raise ShoalError(f"{path} is in the way, and is not Shoal's. Move it or remove it.")
    claim_folder(path, KIND, FORMAT)
    with (path / "lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ShoalError(f"another training is writing {output}") from None
        yield path


def write_model(
    output: Path,
    base: ModelSource,
    classes: list[str],
    tensors: dict[str, np.ndarray],
    accuracy: float | None,
) -> None:
    digest = hashlib.sha256(msgspec.msgpack.encode(classes))
    for name in sorted(tensors):
        digest.update(tensors[name].data)
    stored_base = replace(base, file=base.file and BASE_FILE.encode(), embeddings=False)
    config = TrainedConfig(
        trained_folder.FORMAT, classes, stored_base, digest.hexdigest(), accuracy
    )
    output.mkdir(exist_ok=True)
    with draft_folder_in(output) as draft:
        (draft / repository.CONFIG_FILE).write_bytes(
            msgspec.json.format(msgspec.json.encode(config))
        )
        save_file(tensors, draft / WEIGHTS_FILE, {"training_id": config.training_id})
        shutil.copymode(draft / repository.CONFIG_FILE, draft / WEIGHTS_FILE)
        if base.file and os.path.isdir(base.file):
            repository.pack(base, draft / BASE_FILE)
        elif base.file:
            shutil.copyfile(base.file, os.fsencode(draft / BASE_FILE))
        # The config goes first, since it marks the folder as Shoal's. The weights go last, and
        # until then the loader sees that the files do not belong together.
        publish(draft / repository.CONFIG_FILE, output / repository.CONFIG_FILE)
        if base.file:
            publish(draft / BASE_FILE, output / BASE_FILE)
        else:
            (output / BASE_FILE).unlink(missing_ok=True)
        publish(draft / WEIGHTS_FILE, output / WEIGHTS_FILE)
