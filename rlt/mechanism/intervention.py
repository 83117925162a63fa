"""`rlt.intervene`: the study's swaps, their controls, and every channel at every position."""

import math
from functools import partial

from tqdm import tqdm

from rlt.checkpoint import Checkpoint
from rlt.mechanism.programs.interchange import MEAN_PROGRAMS, choose_arms, interchange
from rlt.mechanism.programs.intervention_report import analyse
from rlt.mechanism.programs.pairs import Pairs, draw_pairs, held_out_pairs, require_site
from rlt.mechanism.programs.subject import (
    channel_names,
    experiment,
    lag,
    lengths_for,
    midpoint,
    open_subject,
    require_room_for_trials,
    require_room_to_run,
    require_size,
)
from rlt.models.recurrent import rows_at_once
from rlt.options import Arm, InterveneSettings
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Results
from rlt.runs.run import Run

SWEEP_STEPS = 64  # longer programs are swept at this many evenly spaced steps
STATES = 4  # held at once: the recipient's, two donors', and an arm's


def intervene(settings: InterveneSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    lengths, seed = lengths_for(subject, settings.lengths, (8, 16, 32)), settings.seed
    require_size(settings.pairs, lengths[-1])
    arms, channels = choose_arms(subject, settings.arms, settings.extra_arms), channel_names(subject)
    main = lengths[(len(lengths) - 1) // 2]

    steps = range(1, main, math.ceil(main / SWEEP_STEPS)) if settings.sweep else range(0)
    _require_room(subject, settings, lengths, main, len(steps), len(arms) + len(channels))

    def pairs(length: int, step: int | None = None, count: int = settings.pairs) -> Pairs:
        step = step or settings.step or midpoint(subject, length)
        require_site(step, length)
        draw = held_out_pairs if settings.held_out else draw_pairs
        return draw(subject.task, count, length, step, seed).distinct()

    drawn = {length: pairs(length) for length in lengths}
    plan = [("swap", drawn[length], arms) for length in lengths]
    if settings.controls:
        sources = ("same_register", "mean", "noise")
        controls = {
            f"{name}: {source}": Arm(channels=(name,), source=source) for name in channels for source in sources
        }
        plan.append(("control", drawn[main], controls))
    if settings.sweep:
        singly = choose_arms(subject, [*channels, *arms], settings.extra_arms)
        del singly["donor_replay"]
        plan += [("position", pairs(main, step, settings.sweep_pairs), singly) for step in steps]

    def measure(run: Run) -> list[Row]:
        run.hashes["data"] = digest([[digest(one.recipient), digest(one.donor)] for _, one, _ in plan])
        trials: list[Row] = []
        for kind, one, its_arms in tqdm(plan, "swapping", disable=None, leave=False):
            work = partial(interchange, subject, one, its_arms, seed, kind)
            trials += run.stage(f"{kind}-{one.length}-{one.step}", work)
        trials.append({"kind": "lag", "tokens": lag(subject, drawn[main].step)})
        return trials + [{"kind": "arm", "arm": name} | arm.model_dump(mode="json") for name, arm in arms.items()]

    return experiment("intervene", settings, subject, measure, analyse)


def _require_room(
    subject: Checkpoint, settings: InterveneSettings, lengths: list[int], main: int, sweep_steps: int, arms: int
) -> None:
    swept = sweep_steps * settings.sweep_pairs
    if swept:
        require_size(settings.sweep_pairs, main)
    pairs = settings.pairs * (len(lengths) + settings.controls) + swept
    require_room_for_trials(pairs * arms, 2 * (settings.pairs * sum(lengths) + swept * main))
    require_room_to_run(subject, min(settings.pairs, rows_at_once(lengths[-1])), lengths[-1], STATES)
    if settings.controls:
        require_room_to_run(subject, MEAN_PROGRAMS, main // 2)
