"""What clients, a node's worker manager and its child processes say to each other about models."""

from shoal.actors.coordinator.messages.rows import Timing
from shoal.bus import Address, Bulk, Done, Message, Request
from shoal.vision.records import (
    DEFAULT_IMAGE_TIMEOUT_S,
    DEFAULT_MAX_PIXELS,
    ModelReady,
    ModelRequest,
    ModelSource,
)

from .formats import InferenceConfig, ModelVersion

MODEL_PREPARER = "model-preparer"
# The actor that keeps the added models. Only the leader's answers.
REGISTRY = "registry"
MODEL_OWNERS = "model/"
SERVED_OWNERS = "served/"
# A claim under either of those ends once nothing has needed it for this long.
CLAIM_LEASE_S = 30.0
# A busy worker delivers after the first image that ends this long after its last delivery.
DELIVER_EVERY_S = 1.5
# How the error begins for an image that crashes or hangs whatever opens it.
FATAL_IMAGE = "two fresh workers failed on this image alone"


class PrepareModel(Request[ModelReady], frozen=True):
    """Convert and check a model, unless the cache has it."""

    model_request: ModelRequest
    # Cleared once converting has crashed a process. The model is then not exported to ONNX.
    may_try_onnx: bool = True
    # Set once converting has crashed a second one.
    crash: str | None = None
    image_timeout_s: float = DEFAULT_IMAGE_TIMEOUT_S
    max_pixels: int = DEFAULT_MAX_PIXELS
    # Places in the sample of images that crash or hang a decoder.
    unsafe: tuple[int, ...] = ()
    # The sample with the paths of temporary copies, if its images are in a cluster's store. Those
    # paths differ each time, so they stay out of `model_request`, which decides the cache's key.
    fetched_sample: Bulk | None = None
    # The texts that `ModelRequest.prompts_digest` stands for, encoded like labels.
    prompts: Bulk | None = None

    @property
    def readable_sample(self) -> bytes | None:
        return self.fetched_sample.data if self.fetched_sample else self.model_request.sample


class CheckDecode(Request[Done], frozen=True):
    """Decode this image. Without a location, it only shows that the process has started."""

    location: bytes | None
    max_pixels: int


class Reference(Message, frozen=True):
    """The results of the model's own library, and how many images it did per second."""

    results: Bulk
    rate: float


class TextEncoderSettings(Message, frozen=True):
    source: ModelSource


class TextEmbedding(Message, frozen=True):
    # Little-endian float32.
    values: bytes


class EmbedText(Request[TextEmbedding], frozen=True):
    text: str


class ConverterSettings(Message, frozen=True):
    cache: bytes
    threads: int


class RunReference(Request[Reference], frozen=True):
    """Compute a page of images with the model's own library."""

    settings: InferenceConfig
    page: Bulk


class Versions(Message, frozen=True):
    models: tuple[ModelVersion, ...]


class AddModel(Request[Versions], frozen=True):
    """Add a version of a model. The reply holds that version.

    Until the reply, a removal frees all that the name has claimed, so the sender claims its blobs
    again.
    """

    model: ModelVersion


class ListModels(Request[Versions], frozen=True):
    """List each model's newest version or, given a name, all its versions, oldest first."""

    name: str | None = None


class RemoveModel(Request[Done], frozen=True):
    name: str
    # The token of its newest version, so that a repeat spares a later model of this name.
    token: int


class LeaseRenewed(Message, frozen=True):
    # False if the lease had lapsed, so that the blobs must be stored again.
    has_claims: bool


class RenewServed(Request[LeaseRenewed], frozen=True):
    """Keep the claims that a gateway has made under `served_owner`."""

    lease: str


def model_owner(name: str) -> str:
    """Return the owner under which an added model's blobs are claimed in the store."""
    return f"{MODEL_OWNERS}{name.lower()}/"


def served_owner(lease: str, name: str) -> str:
    """Return the owner that claims a served model's blobs while its lease is renewed."""
    return f"{SERVED_OWNERS}{lease}/{name}"


class WorkerSettings(Message, frozen=True):
    manager: Address
    threads: int
    gpu: int
    # In place of `threads`, for a model that runs on the GPU.
    gpu_threads: int = 1


class Work(Message, frozen=True):
    """Some inputs for a worker, with the packed `InferenceConfig` to run them with."""

    job: str
    settings: bytes
    page: Bulk


class PullBatch(Request[Work], frozen=True):
    """Ask for work, and wait until there is some.

    A worker numbers its pulls from 1, and does them in order.
    """

    worker: str
    ticket: int


class Loaded(Request[Done], frozen=True):
    """The worker has loaded the model, so from now on an image may be to blame if it dies."""

    worker: str
    ticket: int
    # To be added to the image timeout, for a model that is slow or takes many images at once.
    allowance_s: float


class WaitsForMemory(Message, frozen=True):
    """The worker has spent the time since its last result waiting for memory to decode an image."""

    worker: str


class CancelBatch(Request[Done], frozen=True):
    """Stop this work at the next step of the engine."""

    ticket: int


class ReturnBatch(Request[Done], frozen=True):
    """The worker gives back the rest of its work: it was cancelled, unless a reason is given."""

    worker: str
    ticket: int
    # Why the inputs cannot be read; why the model cannot be loaded.
    unreadable: str | None = None
    unloadable: str | None = None


class SubmitResults(Request[Done], frozen=True):
    """The results of `count` images, from `offset` within the work."""

    worker: str
    ticket: int
    offset: int
    count: int
    failed: tuple[int, ...]
    results: Bulk
    timing: Timing
