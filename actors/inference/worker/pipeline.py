"""What turns a worker's inputs into results, whichever kind the model is."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from msgspec.structs import replace

from shoal.actors.inference.formats import InferenceConfig, InputPage
from shoal.actors.serving.messages import OnlineImage
from shoal.vision.engines import Engine, EngineResources, open_engine
from shoal.vision.engines.zero_shot import ClassVectors, ZeroShotEngine
from shoal.vision.kinds.base import BatchedKind, PictureKind
from shoal.vision.kinds.classify import Classify
from shoal.vision.kinds.detect import Detect
from shoal.vision.kinds.function import Function
from shoal.vision.prepare.parity import ExpectedOutputs
from shoal.vision.records import CLASS_VECTORS_FILE, PreparedModel, Result

from .batched import BatchedPipeline
from .boxes import BoxPipeline
from .functions import FunctionPipeline
from .pictures import PicturePipeline
from .recomputing import RecomputingPipeline


class Pipeline(Protocol):
    """Computes images with one model. Its iterators block, and yield one engine step at a time."""

    def run(self, page: InputPage) -> Iterator[list[Result]]:
        """Compute a job's inputs. Raises `SourceGone`."""

    def compute_requests(self, images: Sequence[OnlineImage]) -> Iterator[list[Result]]:
        """Compute the images of online requests, each with its own parameters."""


def open_pipeline(config: InferenceConfig, threads: int, gpu: int) -> tuple[Pipeline, float]:
    """Load a model, and prove that it runs before any image can be blamed for a crash. Blocks.

    Also returns how long it may be silent, beyond the time for one image, without being hung.
    """
    # A pipeline is in a cycle with its decoder, so an evicted one holds its weights until now.
    gc.collect()

    def open_checked(model: PreparedModel) -> Engine:
        engine = open_engine(
            model, EngineResources(threads, gpu, config.batch_size, config.has_streams)
        )
        if config.checks_parity:
            ExpectedOutputs.load(model).check_on_node(engine, model)
        return engine

    return build_pipeline(config, open_checked, threads, gpu)


def build_pipeline(
    config: InferenceConfig, engine_for: Callable[[PreparedModel], Engine], threads: int, gpu: int
) -> tuple[Pipeline, float]:
    """Do what `open_pipeline` does, with the engines that `engine_for` opens."""

    def scoring(model: PreparedModel, is_for_close_calls: bool = False) -> Engine:
        engine = engine_for(model.for_close_calls() if is_for_close_calls else model)
        if not model.is_zero_shot:
            return engine
        return ZeroShotEngine(engine, ClassVectors.load(model.path(CLASS_VECTORS_FILE)))

    kind, model = config.open_kind(), config.model
    pipeline: BatchedPipeline | BoxPipeline | FunctionPipeline | PicturePipeline
    if isinstance(kind, Function):
        pipeline = FunctionPipeline(kind, config, threads, gpu)
    elif isinstance(kind, PictureKind):
        pipeline = PicturePipeline(kind, config, scoring(model), threads)
    elif isinstance(kind, Detect) and model.then:
        then = scoring(replace(model.then, folder=model.folder))
        pipeline = BoxPipeline(kind, config, scoring(model), then, threads)
    elif isinstance(kind, Classify) and model.recomputation and model.classes:
        default_engine = scoring(model, is_for_close_calls=True)
        pipeline = RecomputingPipeline(kind, config, scoring(model), default_engine, threads)
    else:
        assert isinstance(kind, BatchedKind)
        pipeline = BatchedPipeline(kind, config, scoring(model), threads)
    return pipeline, pipeline.warm_up()
