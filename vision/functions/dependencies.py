"""What a function's code shows that it depends on: packages, environment variables and data files.

None travels with a job, but all are in the digest which decides whether a row may be reused. The
files are found by the strings in the code, since libraries open weights in native code, which
`file_reads.py` cannot watch. Taking in a file too many only costs a run its earlier rows.
"""

import ast
import glob
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib import metadata
from itertools import islice
from pathlib import Path, PurePath

from shoal.vision.images.inputs import IMAGE_SUFFIXES
from shoal.vision.prepare.cache import file_digest

# A name of these that is partly computed stands for every file that fits it.
_WEIGHTS = ".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".onnx", ".h5", ".keras", ".tflite"
_TEXT = ".txt", ".csv", ".tsv", ".jsonl"
_DATABASES = ".db", ".sqlite", ".sqlite3", ".duckdb"
_DATA = (
    *(*_WEIGHTS, *_TEXT, *_DATABASES),
    *(".bin", ".pb", ".pkl", ".pickle", ".joblib", ".npy", ".npz", ".faiss", ".parquet", ".xlsx"),
    *(".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".xml"),
)
_WRITING_MODES = {"a", "ab", "at", "a+", "w", "wb", "wt"}
_SAVING = "save", "save_file", "savefig", "imsave", "imwrite"
MAX_PATH_CHARS = 4096
# Of each of: the names of files, the strings that are tried as folders, and the folders found.
MAX_NAMES, MAX_TRIED, MAX_FOLDERS = 1000, 5000, 50
# Each row has a stamp for each ending in each folder.
MAX_ENDINGS, MAX_SIDECAR_FOLDERS = 6, 4
# Variables that say how to log in or how to compute, and not what to compute.
_IGNORED_VARIABLES = re.compile(
    r"(KEY|KEY_ID|TOKEN|SECRET|PASSWORD|_THREADS)$|^(CUDA_|SLURM_|(TMPDIR|PATH|_)$)"
)


def package_versions(imported: Collection[str]) -> list[str]:
    """List the installed distributions that provide these top-level modules."""
    providers = metadata.packages_distributions() if imported else {}
    names = {name for module in imported for name in providers.get(module, ()) if name}
    return [f"{name} {metadata.version(name)}" for name in sorted(names)]


def variables_named(strings: Collection[str]) -> dict[str, str]:
    """Return the environment variables whose names are among the strings."""
    names = sorted(os.environ.keys() & strings)
    return {name: os.environ[name] for name in names if not _IGNORED_VARIABLES.search(name)}


def name_endings(strings: Collection[str], outputs: Collection[str]) -> tuple[bytes, ...]:
    """Return the strings that may end the name of an input's sidecar file, such as ".json"."""
    endings = {
        text
        for text in set(strings) - set(outputs)
        if text.lower().endswith((*_DATA, *IMAGE_SUFFIXES, ".xmp"))
        and re.fullmatch(r"[._-][\w.-]{1,40}", text)
    }
    image_types = {text for text in endings if text.lower() in IMAGE_SUFFIXES}
    if len(image_types) > 2:  # a list of the types to accept, which names no sidecar
        endings -= image_types
    return tuple(map(os.fsencode, sorted(endings)[:MAX_ENDINGS]))


def replacements_in(tree: ast.AST) -> Iterator[tuple[bytes, bytes]]:
    """Yield the arguments of calls such as `path.replace("images", "masks")`."""
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if getattr(call.func, "attr", "") == "replace":
            texts = [getattr(argument, "value", None) for argument in call.args[:2]]
            names = [t for t in texts if isinstance(t, str) and re.fullmatch(r"[\w./-]{3,40}", t)]
            if len(names) == 2:
                yield os.fsencode(names[0]), os.fsencode(names[1])


def strings_in(tree: ast.Module) -> Iterator[str]:
    """Yield a module's strings, except those of the part that runs only as a script."""
    for statement in tree.body:
        if not (isinstance(statement, ast.If) and "'__main__'" in ast.unparse(statement.test)):
            yield from _strings_under(statement)


def outputs_in(tree: ast.AST, variables: Mapping[str, object]) -> Iterator[str]:
    """Yield the names of files that the code writes. If they counted, it could never resume.

    `variables` are those that the code uses and does not assign.
    """
    known = _strings_by_name(tree, variables)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name = getattr(call.func, "attr", getattr(call.func, "id", ""))
        modes = [word.value for word in call.keywords if word.arg in ("mode", "filemode")]
        modes += call.args if name == "open" else []
        is_writing = _WRITING_MODES & {text for mode in modes for text in _strings_under(mode)}
        if is_writing or name == "write_text" or name.endswith("FileHandler"):
            # If the code also reads such a file, Python opens it, and `file_reads.py` sees that.
            named = _named(call.func if name == "write_text" else call, known)
            yield from (text for text in named if text.lower().endswith((*_TEXT, ".json")))
        elif name in _SAVING:
            # Whole names of weights are left in, since one file often both trains and loads them.
            texts = _named(call, known)
            yield from (t for t in texts if t.lower().endswith(IMAGE_SUFFIXES) or _is_partial(t))


def _strings_by_name(tree: ast.AST, variables: Mapping[str, object]) -> dict[str, set[str]]:
    """Map each variable, attribute and parameter to the strings that are assigned to it."""
    known = {name: {str(v)} for name, v in variables.items() if isinstance(v, str | PurePath)}
    for node in ast.walk(tree):
        pairs: list[tuple[str, ast.AST]] = []
        if isinstance(node, ast.Assign):
            pairs = [(ast.unparse(target), node.value) for target in node.targets]
        elif isinstance(node, ast.AnnAssign) and node.value:
            pairs = [(ast.unparse(node.target), node.value)]
        elif isinstance(node, ast.arguments):
            pairs = [(a.arg, d) for a, d in zip(node.args[::-1], node.defaults[::-1], strict=False)]
        for name, value in pairs:
            known[name] = known.get(name, set()) | _named(value, known)
    return known


def _named(tree: ast.AST, known: Mapping[str, set[str]]) -> set[str]:
    used = (ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Name | ast.Attribute))
    texts = {*_strings_under(tree), *(text for name in used for text in known.get(name, ()))}
    return {text for text in texts if text.lower().endswith((*_DATA, *IMAGE_SUFFIXES))}


def _strings_under(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def folders_named(strings: Collection[str], starts: Collection[Path]) -> list[Path]:
    """Find the folders that the strings name, from any of `starts`."""
    paths = _possible_paths(strings)[:MAX_TRIED]
    tried = (start / part for path in paths for part in _folders(path) for start in starts)
    return list(dict.fromkeys(filter(os.path.isdir, tried)))[:MAX_FOLDERS]


def data_file_digests(
    strings: Collection[str],
    outputs: Collection[str],
    starts: Collection[Path],
    folders: Collection[Path],
) -> dict[bytes, str]:
    """Hash the files that the strings name, in `starts` or in the `folders` that they name."""
    # A pickled path has its last part among the strings too.
    strings = set(strings) - {*outputs, *map(os.path.basename, outputs)}
    paths = _possible_paths(strings)
    # Images have a limit of their own, so that a long list of them cannot crowd out the weights.
    names = [
        name
        for suffixes in (_DATA, IMAGE_SUFFIXES)
        for name in [path for path in paths if path.lower().endswith(suffixes)][:MAX_NAMES]
    ]
    if any(text.lstrip().lower().startswith("insert ") for text in strings):  # its results go there
        names = [name for name in names if not name.lower().endswith(_DATABASES)]
    files = {folder / name for folder in (*starts, *folders) for name in names}
    # Such a string is the end of a computed name, as in f"models/{name}.pt", or is a glob.
    endings = {name for name in names if name.lower().endswith(_WEIGHTS) and _is_partial(name)}
    for pattern in (f"{glob.escape(str(f))}/*{e}" for f in (*starts, *folders) for e in endings):
        files.update(map(Path, islice(sorted(glob.glob(pattern)), MAX_NAMES)))
    # A model that transformers or timm saved is named by its folder.
    for model in (folder for folder in folders if folder not in starts):
        if os.path.isfile(model / "config.json"):
            files.update(file for file in model.glob("*") if file.name.endswith(_DATA))
    return readable_file_digests(os.fsencode(os.path.abspath(file)) for file in files)


def readable_file_digests(files: Iterable[bytes]) -> dict[bytes, str]:
    digests = {}
    for file in sorted(filter(os.path.isfile, files)):
        with suppress(OSError):  # then the function cannot read it either
            digests[file] = file_digest(file)
    return digests


def _possible_paths(strings: Iterable[str]) -> list[str]:
    paths = (text for text in strings if 0 < len(text) < MAX_PATH_CHARS and text.isprintable())
    return sorted(map(os.path.expanduser, paths))


def _folders(path: str) -> list[str]:
    """A string may be a folder, or the start of a computed name in one, such as "models/fold"."""
    return [path, os.path.dirname(path)] if "/" in path.strip("/") else [path]


def _is_partial(name: str) -> bool:
    return name[0] in "._-/*" and not name.startswith(("./", "../"))
