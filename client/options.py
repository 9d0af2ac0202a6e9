"""The options of a model or a run, checked before anything is started.

`shoal.vision.options` declares the common ones, and each kind declares its own.
"""

import os
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

from shoal.bus import Record
from shoal.vision.kinds import KINDS, all_options, kind_named
from shoal.vision.kinds.base import Kind
from shoal.vision.loaders import task_of
from shoal.vision.options import CommonOptions, declared_options, parse_names
from shoal.vision.records import Fit, ModelSource, Overrides, PreprocessConfig

from .durations import parse_duration
from .errors import UsageError, usage_errors
from .results.types import Preprocessing

PathLike = str | os.PathLike[str]
# A MODEL as a command takes it, or a function, a class or another callable.
Model = PathLike | Callable[..., Any]
_FITS: dict[str, Fit] = {"center": "center", "squash": "squash", "pad": "border"}


class Options(CommonOptions):
    """The keyword arguments of `run`, `submit`, `serve` and others. Each becomes an attribute."""

    def __init__(self, **keywords: Any) -> None:
        declared = all_options()
        for name in keywords.keys() - declared:
            raise TypeError(f"unexpected keyword argument {name!r}")
        with usage_errors():
            self.given = {
                name: declared[name].checked(_in_full(name, value))
                for name, value in keywords.items()
            }
        # The given options that differ from their defaults.
        self.changed = {
            name: value for name, value in self.given.items() if value != declared[name].default
        }
        vars(self).update({name: option.default for name, option in declared.items()}, **self.given)
        if self.kind not in (None, *KINDS):
            raise UsageError(f"--kind must be {' or '.join(KINDS)}")
        if (self.precision, self.device) == ("int8", "cuda"):
            raise UsageError("int8 runs on CPUs only; leave out --device cuda")
        if self.seed and not self.sample:
            raise UsageError("--seed goes with --sample N")

    def __repr__(self) -> str:
        return f"Options({', '.join(f'{k}={v!r}' for k, v in sorted(self.given.items()))})"

    @property
    def max_pixels(self) -> int:
        return round(self.max_megapixels * 1e6)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Options":
        """Fill in the options that a model was added with, where these do not give them."""
        stated = {name: value for name, value in self.given.items() if value is not None}
        return Options(**{**self.given, **defaults, **stated})

    def model_defaults(self, kind: type[Kind[Any, Any]]) -> dict[str, Any]:
        """Return what `model add` stores besides the model's weights, labels and preprocessing."""
        own = declared_options(kind.Params)
        names = ["bits", "prompt", *(name for name in own if own[name].option.group == "model")]
        return {name: self.changed[name] for name in names if name in self.changed}

    def without_other_kinds(self, kind: type[Kind[Any, Any]]) -> "Options":
        """Drop the options that only other kinds have."""
        known = _usable_options(kind)
        return Options(**{name: value for name, value in self.given.items() if name in known})

    def for_one_of_several(self, source: ModelSource, added_as: str | None = None) -> "Options":
        """Keep the options that suit this model, of those given for several."""
        task = task_of(source)
        is_zero_shot = task == "zero-shot" and self.classes is not None
        own_kind = added_as or ("embed" if task == "zero-shot" else task)
        kind = "classify" if is_zero_shot else self.kind or own_kind
        given = self.without_other_kinds(kind_named(kind)).given
        unused = () if is_zero_shot or "then" in given else ("classes", "prompt")
        return Options(**{name: value for name, value in given.items() if name not in unused})

    def params_for(self, kind: type[Kind[Any, Any]]) -> Record:
        """Return the kind's `Params`. Raises `UsageError` for an option that it has no use for."""
        own, declared = declared_options(kind.Params), all_options()
        for name in (name for name in self.changed if name not in _usable_options(kind)):
            raise UsageError(f"{declared[name].flag} is not for {kind.model_noun}")
        if self.precision == "int8" and not kind.may_use_int8:
            raise UsageError(f"--precision int8 is not for {kind.model_noun}")
        if self.pictures is not None and not kind.makes_pictures:
            raise UsageError("--pictures is for a model that makes pictures; see --kind image")
        given = {name: value for name, value in self.given.items() if name in own}
        with usage_errors():
            values = {n: own[n].checked(value) for n, value in given.items() if value is not None}
        params: Record = kind.Params(**values)
        return params


def _in_full(name: str, value: Any) -> Any:
    """Turn a keyword's short form into its declared type, such as one glob into a list."""
    if name == "input_size" and isinstance(value, Integral):
        return value, value
    if name in ("exclude", "keep") and (value is None or isinstance(value, str | os.PathLike)):
        return [value] if value else ()
    if name == "classes" and isinstance(value, str):
        return parse_names(value)
    return parse_duration(value) if name == "every" and isinstance(value, str) else value


def _usable_options(kind: type[Kind[Any, Any]]) -> set[str]:
    others = {name for other in KINDS.values() for name in other.own_options}
    common = declared_options(CommonOptions).keys() - others - {*kind.unused_options}
    usable = {*common, *kind.own_options, *declared_options(kind.Params)}
    return usable if kind.has_labels else usable - {"labels"}


def model_text(model: Model) -> str:
    """Return MODEL as text. That of a callable only names it."""
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    if not callable(model):
        raise UsageError(f"a model is a name, a path or a function, not a {type(model).__name__}")
    return f"py:{getattr(model, '__name__', type(model).__name__)}"


def overrides_of(options: Options) -> Overrides:
    fit = _FITS[options.fit] if options.fit else None
    return Overrides(
        options.input_size, options.crop, options.interpolation, options.mean, options.std, fit
    )


def preprocessing_of(preprocess_config: PreprocessConfig, exact: bool) -> Preprocessing:
    """Describe a model's preprocessing for users, with the name that `--fit` has for its mode."""
    fit = "pad" if preprocess_config.fit == "border" else preprocess_config.fit
    return Preprocessing(
        preprocess_config.size,
        preprocess_config.resize,
        fit,
        preprocess_config.interpolation,
        preprocess_config.mean,
        preprocess_config.std,
        exact,
    )
