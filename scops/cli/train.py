"""`scops train`"""

from typing import Annotated

from typer import Argument, Option

from scops.runtime import configure_jax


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
    configure_jax()
    from scops.config import load_config

    settings = load_config(config, overrides or ())
    from scops import api, training

    (training.dry_run if dry_run else api.train)(settings)
