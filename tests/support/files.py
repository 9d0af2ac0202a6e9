"""Seeded files, and their replicas on real nodes' disks."""

from hashlib import sha256
from random import Random


def write_tree(folder, sizes, seed=0):
    """Returns the contents by their relative paths."""
    random = Random(seed)
    contents = {name: random.randbytes(size) for name, size in sizes.items()}
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return contents


def read_tree(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def replicas(cluster_folder, content):
    return sorted(cluster_folder.glob(f"data/*/blobs/*/{sha256(content).hexdigest()}"))
