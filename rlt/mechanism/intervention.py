"""`rlt.intervene`: the study's swaps, their controls, and every channel at every position."""

from functools import partial

from tqdm import tqdm

from rlt.checkpoint import Checkpoint
from rlt.mechanism.interchange import choose_arms, interchange
from rlt.mechanism.intervention_report import analyse
from rlt.mechanism.pairs import Pairs, draw_pairs
from rlt.mechanism.subject import channel_names, experiment, lag, lengths_for, midpoint, open_subject, require_size
from rlt.options import Arm, InterveneSettings
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Results
from rlt.runs.run import Run

SWEEP_STEPS = 64  # longer programs are swept at this many evenly spaced steps


def intervene(settings: InterveneSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    lengths, seed = lengths_for(subject, settings.lengths, (8, 16, 32)), settings.seed
    require_size(settings.pairs, lengths[-1])
    arms, channels = choose_arms(subject, settings.arms, settings.extra_arms), channel_names(subject)
    main = lengths[(len(lengths) - 1) // 2]

    def pairs(length: int, step: int | None = None, count: int = settings.pairs) -> Pairs:
        return draw_pairs(subject.task, count, length, step or settings.step or midpoint(subject, length), seed)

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
        steps = range(1, main, -(-main // SWEEP_STEPS))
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
