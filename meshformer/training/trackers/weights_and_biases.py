"""Reports to Weights & Biases, which its own variables, such as WANDB_MODE, configure."""

import os
import uuid
from pathlib import Path
from typing import Any

from meshformer.training.trackers.base import DEFAULT_PROJECT, ChartKey, Ending, Tracker

# By default wandb also uploads the command line, the terminal's output, Git's remote and facts
# about the machine, any of which may hold a credential.
_SETTINGS: dict[str, Any] = {
    "quiet": True,
    "console": "off",
    "host": "",
    "disable_git": True,
    "disable_code": True,
    "save_code": False,
    "disable_job_creation": True,
    "x_disable_meta": True,
    "x_disable_machine_info": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    # In seconds. Without a limit, an unreachable server keeps the process from exiting.
    "finish_timeout": 45,
}


class WeightsAndBiases(Tracker):
    name = "wandb"
    advice = "Log in with `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline"

    def connect(self) -> None:
        import wandb

        if wandb.setup().settings.mode not in ("offline", "dryrun", "disabled"):
            wandb.login()

    def open(self, key: ChartKey | None) -> ChartKey | None:
        import wandb

        given = wandb.setup().settings
        # WANDB_RUN_ID names the trainer's chart, and an evaluator may share its environment.
        new_id = uuid.uuid4().hex[:8] if self.is_evaluator else None
        place = key or {"id": new_id, "project": given.project or DEFAULT_PROJECT}
        is_beside_run = isinstance(self.folder, Path) and "WANDB_DIR" not in os.environ
        self._run = run = wandb.init(
            id=place.get("id"),
            project=place.get("project"),
            entity=place.get("entity"),
            name=None if key else given.run_name or self.title,
            dir=str(self.folder) if is_beside_run else None,
            resume="allow",
            # A run that the user's own program has open stays as it is.
            reinit="create_new",
            settings=wandb.Settings(**_SETTINGS),
        )
        # Under WANDB_MODE=disabled the run has a made-up entity, which must not be stored.
        if run.disabled:
            return None
        # wandb drops a point whose own step is not the highest so far, as after a resume from an
        # earlier checkpoint. So the charts have our step as their axis.
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        return key or {"id": run.id, "project": run.project, "entity": run.entity or None}

    def describe(self, step: int, settings: dict[str, Any]) -> None:
        self._run.config.update(settings, allow_val_change=True)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log({"step": step, **metrics})

    def finish(self, ending: Ending) -> None:
        self._run.finish(exit_code=0 if ending == Ending.FINISHED else 1)
