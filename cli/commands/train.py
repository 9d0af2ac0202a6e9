"""`shoal train`."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from shoal.cli.options import MODEL_NAMES, completing_argument, global_options, with_named_options
from shoal.cli.views.terminal import EXIT_SOME_FAILED, Terminal

_MODEL = completing_argument(
    "MODEL",
    f"The model to begin from: {', '.join(MODEL_NAMES)}, Hugging Face's ORG/NAME, timm:NAME, "
    "torchvision:NAME, or a model's folder.",
    MODEL_NAMES,
)


@global_options
@with_named_options(
    "weights", "input_size", "fit", "crop", "interpolation", "mean", "std", "device"
)
def train(
    ctx: typer.Context,
    model: Annotated[str, _MODEL],
    folder: Annotated[
        str,
        Argument(
            metavar="FOLDER",
            help="A folder with a sub-folder of images for each class, or with train/ and val/ "
            "that have those.",
        ),
    ],
    output: Annotated[
        str,
        Option("--output", "-o", metavar="DIR", help="Write the trained model to this folder."),
    ],
    epochs: Annotated[
        int | None,
        Option(metavar="N", help="Go through the images this many times. The default is 5."),
    ] = None,
    head_only: Annotated[
        bool,
        Option(
            "--head-only", help="Fit only a new last layer, which takes about as long as a run."
        ),
    ] = False,
    validation: Annotated[
        float,
        Option(
            metavar="SHARE",
            help="Hold out this share of each class to measure accuracy, unless there is val/.",
        ),
    ] = 0.2,
    learning_rate: Annotated[
        float | None,
        Option(
            metavar="RATE",
            help="Begin with this learning rate. The default is 0.0001 for a model with batch "
            "norm, and 0.00001 for others.",
        ),
    ] = None,
    batch_size: Annotated[
        int, Option(metavar="N", help="Train on this many images in each step.")
    ] = 16,
    no_flip: Annotated[
        bool, Option("--no-flip", help="Do not mirror images, as for text or road signs.")
    ] = False,
    seed: Annotated[
        int, Option(metavar="N", help="Draw the validation images and the batches with this seed.")
    ] = 0,
    fresh: Annotated[
        bool, Option("--fresh", help="Start again, and reuse nothing of an earlier training.")
    ] = False,
    **options: Any,
) -> None:
    """Train a classifier on your own classes, on this machine.

    The folder that it writes is a MODEL for `shoal run`. The same command resumes.

    Example: shoal train resnet50 animals -o animal-model --head-only
    """
    from shoal import client
    from shoal.cli.views.training import showing_training, training_summary

    terminal: Terminal = ctx.obj
    terminal.after_interrupt = "; the same command resumes"
    with showing_training(terminal) as show:
        trained = client.train(
            model,
            folder,
            output,
            epochs=epochs,
            head_only=head_only,
            validation=validation,
            learning_rate=learning_rate,
            batch_size=batch_size,
            no_flip=no_flip,
            seed=seed,
            fresh=fresh,
            on_progress=show,
            on_step=show,
            on_note=terminal.note,
            **options,
        )
    errors = [row.select([]) for row in trained.first_errors]
    facts = vars(trained) | {"output": str(trained.output), "first_errors": errors}
    terminal.result(facts, training_summary(trained))
    if trained.failed:
        raise typer.Exit(EXIT_SOME_FAILED)
