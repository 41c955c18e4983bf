"""A Slurm script that trains with a plan."""

import math
import re

from meshformer.errors import MeshformerError, either
from meshformer.planning.costs import Plan
from meshformer.planning.duration import Duration
from meshformer.planning.hardware import Hardware

# Few clusters allow longer jobs. A longer run takes several, each of which resumes the last.
_MOST_HOURS = 24
_SECONDS_TO_SAVE = 120
_CPUS_A_GPU = 4
_SCRIPT = """\
#!/bin/bash
# Written by `meshformer plan`. Submit it with sbatch, from a shell in which `meshformer` runs.
# Flags before the script's name, such as --partition, --account or --time, go to Slurm and win
# over those below. Flags after it go to `meshformer train`. If you move this script to
# another machine, check its paths, and those in its config file if it has one.
{directives}

# Some clusters would kill the other tasks as soon as the first has saved and exited.
export SLURM_KILL_BAD_EXIT=0
result=$(mktemp)
trap 'rm -f "$result"' EXIT
srun {command} --json "$@" | tee "$result"
status=${{PIPESTATUS[0]}}

# The signal before the time limit makes the run save a checkpoint, print its step and exit with
# 143. Slurm requeues a job by itself only after a preemption or a node's failure, so the script
# asks for it. A job that saved nothing would only fail in the same way again, without end.
if [ "$status" -eq 143 ]; then
    if grep -q '{{"step": ' "$result"; then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "The job was stopped before it could save, so it is not requeued. If its time" \\
            "ran out, raise --time, or prepare the data first with 'meshformer datagen'." >&2
    fi
fi
exit "$status"
"""


def check(hardware: Hardware, devices: int) -> None:
    """Refuses a plan that no Slurm job could run."""
    if hardware.platform == "tpu":
        raise MeshformerError(
            "--write_slurm is for GPUs and CPUs. On a TPU pod, take --write_config, and start the "
            "same `meshformer train` command on every host."
        )
    per_host = hardware.devices_per_host
    if devices > per_host and devices % per_host:
        even = max(n for n in range(1, per_host) if devices % n == 0)
        counts = either(per_host * (devices // per_host + more) for more in (0, 1))
        raise MeshformerError(
            f"{devices:,} devices do not fill hosts of {per_host}, and every host of a job needs "
            f"the same number. Plan for {counts} devices, or add --devices_per_host={even}."
        )


def _hours(duration: Duration | None) -> int:
    """The time limit: twice the estimate, and an hour to prepare the data and to compile."""
    return min(_MOST_HOURS, math.ceil(duration.seconds / 1800) + 1) if duration else _MOST_HOURS


def script(plan: Plan, duration: Duration | None, name: str, command: str) -> str:
    """A script that runs `command`, which is already quoted, as one task on each host."""
    hardware, devices = plan.hardware, plan.mesh.size
    check(hardware, devices)
    per_node = min(devices, hardware.devices_per_host)
    resources = [f"--gpus-per-node={per_node}"] if hardware.platform == "gpu" else []
    if resources and per_node < hardware.devices_per_host:
        resources += [f"--cpus-per-gpu={_CPUS_A_GPU}"]
    else:
        # Without these, many clusters give a task one core and that core's share of the memory.
        resources += ["--exclusive", "--mem=0"]
    # A run finishes the step that it is in, and the one queued behind it, before it saves.
    warning = min(_SECONDS_TO_SAVE + 60 * round(plan.seconds / 30), 3600)
    directives = [
        # Slurm reads these lines by rules of its own, so the name keeps only plain characters.
        f"--job-name={re.sub(r'[^A-Za-z0-9_.-]+', '_', name) or 'meshformer'}",
        f"--nodes={devices // per_node}",
        "--ntasks-per-node=1",
        *resources,
        f"--time={_hours(duration)}:00:00",
        f"--signal=TERM@{warning}",
        "--requeue",
        "--open-mode=append",
    ]
    return _SCRIPT.format(directives="\n".join(f"#SBATCH {x}" for x in directives), command=command)
