"""Whether torchrun or SLURM's srun started this process as one of a training's several. Only the first writes."""

import os
from typing import NamedTuple

from rlt.settings import RunSettings, TrainerSettings


class Launch(NamedTuple):
    name: str
    rank: int
    size: int  # the processes on all nodes


def find(settings: RunSettings) -> Launch | None:
    """None for a command that runs alone, or starts its own processes. A SLURM job on one node is such a one."""
    if not isinstance(settings, TrainerSettings):
        return None
    nodes, processes = settings.nodes, settings.recipe.processes
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launch = Launch("torchrun", int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    elif nodes == 1:
        return None
    elif "SLURM_STEP_ID" in os.environ and "SLURM_NTASKS" in os.environ:
        launch = Launch("srun", int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"]))
    else:
        raise ValueError(f"trainer.num_nodes={nodes} needs a launcher: start the command with torchrun or with srun")
    if launch.size != nodes * processes:
        raise ValueError(
            f"{launch.name} started {launch.size} processes, but trainer.num_nodes={nodes} and processes={processes} "
            f"for each node make {nodes * processes}"
        )
    return launch if launch.size > 1 else None
