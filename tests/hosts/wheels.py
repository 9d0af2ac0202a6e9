"""A folder of wheels for Shoal's dependencies, made without a package index.

Those that a node or a command imports are packed again from the tests' environment. The rest are
gigabytes that only workers need, so empty wheels stand in for them.
"""

import re
import zipfile
from importlib import metadata

from packaging.requirements import Requirement

REAL = ["loky", "msgpack", "msgspec", "platformdirs", "psutil", "pyzmq", "rich", "tomlkit", "typer"]
_PURE = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def write_wheels(folder):
    real = set(REAL)
    while more := {need for name in real for need in _needs(name)} - real:
        real |= more
    for name in real | _needs("shoal"):
        (_repack if name in real else _write_empty)(metadata.distribution(name), folder)
    return folder


def _needs(name):
    wanted = map(Requirement, metadata.requires(name) or ())
    return {r.name.lower() for r in wanted if not r.marker or r.marker.evaluate({"extra": ""})}


def _stem(package):
    return f"{re.sub(r'[-.]', '_', package.name)}-{package.version}"


def _repack(package, folder):
    tag = re.search("^Tag: (.*)", package.read_text("WHEEL"), re.M)[1].replace("py2", "py3")
    with zipfile.ZipFile(folder / f"{_stem(package)}-{tag}.whl", "w") as wheel:
        for file in package.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                wheel.write(file.locate(), file)


def _write_empty(package, folder):
    facts = f"Metadata-Version: 2.1\nName: {package.name}\nVersion: {package.version}\n"
    with zipfile.ZipFile(folder / f"{_stem(package)}-py3-none-any.whl", "w") as wheel:
        for name, text in {"METADATA": facts, "WHEEL": _PURE, "RECORD": ""}.items():
            wheel.writestr(f"{_stem(package)}.dist-info/{name}", text)
