"""`scops train`"""

from typing import Annotated

from typer import Argument, Option

import scops


def train(
    config: Annotated[
        str, Argument(metavar="CONFIG", help="A YAML file, or the name of a recipe, such as tiny.")
    ],
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="[KEY=VALUE]...", help="Changes to it, such as train.steps=2000."),
    ] = None,
    dry_run: Annotated[
        bool,
        Option(
            "--dry-run",
            help="Show an example, the data's counts and the memory needed; train nothing.",
        ),
    ] = False,
) -> None:
    """Pretrain or fine-tune a model. The same command again resumes the run."""
    scops.configure_jax()
    settings = scops.load_config(config, overrides or ())
    if dry_run:
        from scops import training

        training.dry_run(settings)
    else:
        scops.train(settings)
