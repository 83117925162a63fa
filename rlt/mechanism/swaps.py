"""The `swap`, `injection` and `state` experiments: every arm at every step, from one pair of clean runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from toolz import groupby

from rlt.causal.outcomes import intervention_table
from rlt.causal.rates import in_words
from rlt.engine.arms import Noise, Site, Write
from rlt.engine.cases import SIDES, Case, rollout
from rlt.engine.decoding import Runner, decode
from rlt.engine.looped import BEFORE, Looped
from rlt.engine.rollouts import Rollout, run_arm
from rlt.engine.writing import aligns, layout_of
from rlt.mechanism.bench import (
    CLAIMS,
    OUTCOMES,
    Bench,
    Trials,
    by_alignment,
    check_control,
    control,
    in_the_prompt,
    same_swap_steps,
    shown_subset,
    swap_steps,
)
from rlt.mechanism.settings import ROLE_ARMS, Options, RoleArm
from rlt.mechanism.steps import in_words as step_in_words
from rlt.mechanism.steps import swap_axis, swap_label
from rlt.options import Arm
from rlt.reporting import glossary
from rlt.reporting.parts import PairText, TrialGroup
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Section, group, percent, select
from rlt.runs.trials import PairId, Trial

NamedArm = tuple[str, Arm | RoleArm | None]  # a control has only its name
Onset = tuple[NamedArm, int]  # an arm, and the step at which it acts


@dataclass(frozen=True)
class Swap(Trial):
    kind = "intervention"
    id: PairId
    arm: str
    step: int
    remaining: int
    strength: float
    outcome: str
    output: str
    aligned: bool


def arms_of(model: Looped, experiments: Collection[str], options: Options) -> list[NamedArm]:
    """`state` includes the injection swap, since the verdict compares the two."""
    arms: list[NamedArm] = [("identity", None), ("all_channels", None)]
    if {"injection", "state"} & set(experiments):
        arms += [(name, ROLE_ARMS[name]) for name in (("injection", "input") if left_behind(model) else ("injection",))]
    if "state" in experiments:
        arms += [("state", ROLE_ARMS["state"]), ("reset", ROLE_ARMS["reset"]), ("noise", RoleArm(noise=options.noise))]
    if "injection" in experiments:
        arms += [("attenuation", RoleArm(strength=strength)) for strength in sorted(set(options.attenuation))]
    if "swap" in experiments:
        alone = [model.with_role(role) for role in ("carried", "reread") if "state" in experiments]  # by those arms
        arms += [(f"only {name}", Arm(channels=(name,))) for name in model.channels if [name] not in alone]
    return [*arms, *options.arms.items(), *options.extra_arms.items()]


def left_behind(model: Looped) -> list[str]:
    return [name for name in model.with_role("reread") if not model.channels[name].injected]


def role_writes(model: Looped, arm: RoleArm, step: int) -> list[Write]:
    carried, reread = (
        [Site.narrowed(name, step, arm) for name in model.with_role(role)] for role in ("carried", "reread")
    )
    if not reread and ("donor" in (arm.injection, arm.input) or arm.strength != 1):
        raise ValueError("the arm changes the injection, and this model has no channel that is reread")
    writes = [Write(site, arm.state) for site in carried if arm.state != "recipient"]
    if arm.noise:
        addresses = [(step, site.name) if number else (step,) for number, site in enumerate(carried)]
        writes += [Write(site, Noise(0, at), "add", arm.noise) for site, at in zip(carried, addresses, strict=True)]
    injected = [site for site in reread if model.channels[site.name].injected]
    swapped = reread if arm.input == "donor" else injected if arm.injection == "donor" else []
    scaled = injected if arm.strength != 1 else []
    writes += [*map(Write, swapped), *(Write(site, operation="scale", amount=arm.strength) for site in scaled)]
    if not writes and arm != RoleArm():
        raise ValueError(
            "an arm changes nothing: say what it does to the state or the injection, if the model has those"
        )
    return writes


def channel_writes(arm: Arm, step: int, seed: int = 0) -> list[Write]:
    source = Noise(seed) if arm.source == "noise" else arm.source
    return [Write(Site.narrowed(name, step, arm), source) for name in arm.channels]


def measure(bench: Bench, cases: Sequence[Case], arms: Sequence[NamedArm]) -> list[Row]:
    return bench.staged("interchange", cases, lambda batch: _batch(bench, batch, arms), same_swap_steps(bench.model))


def _onsets(run: Rollout, case: Case, arms: Sequence[NamedArm]) -> dict[Onset, list[Write]]:
    """The writes of each arm, at each step where it has a site."""
    model, steps = run.model, swap_steps(run, case)
    found: dict[Onset, list[Write]] = {}
    for name, arm in arms:
        if isinstance(arm, Arm) and not set(arm.channels) <= model.channels.keys():
            found |= {((name, arm), step): writes for step, writes in _in_activations(run, arm, steps).items()}
        elif isinstance(arm, Arm):
            found |= {((name, arm), step): channel_writes(arm, step) for step in steps}
        else:
            for step in steps:
                found[(name, arm), step] = role_writes(model, arm, step) if arm else control(model, name, step)
    found = _within_caches(run, found)
    if case.aligned:
        return found
    return {
        ((name, arm), step): writes
        for ((name, arm), step), writes in found.items()
        if name != "all_channels" and all(aligns(model, write) for write in writes)
    }


def _within_caches(run: Rollout, onsets: dict[Onset, list[Write]]) -> dict[Onset, list[Write]]:
    """Without the steps at which a growing channel does not yet have an arm's positions. The last must have them."""

    def exists(site: Site) -> bool:
        if not site.positions or site.name not in run.model.with_role("appended") or site.step == run.steps - 1:
            return True
        needed = max(at + 1 if at >= 0 else -at for at in site.positions)
        tensors = run.tensors(Site(site.name, site.step))
        return layout_of(run.model, site.name).positions_in(tensors[0]) >= needed

    return {onset: writes for onset, writes in onsets.items() if all(exists(write.site) for write in writes)}


def _in_activations(run: Rollout, arm: Arm, steps: range) -> dict[int, list[Write]]:
    """A layer may run before the loop, in some of its steps, or after it."""
    for name in arm.channels:
        layout_of(run.model, name)
    found: dict[int, list[Write]] = {}
    sites = run.sites(arm.channels)
    for name in set(arm.channels) & run.model.activations.keys():
        layers = sorted({site.layers[0] for site in sites if site.name == name and site.layers})
        if not set(arm.layers or ()) <= set(layers):
            raise ValueError(f"{name} is computed in the layers {layers} only")
    for site in sites:
        is_meant = not (site.layers and arm.layers) or site.layers[0] in arm.layers
        if site.layers and arm.positions and run.model.over == "slots" and site.step != BEFORE:
            continue  # positions are the prompt's, and these steps come after it
        if site.layers and arm.positions and run.model.over == "tokens":
            raise ValueError(f"{site.name} has only the newest token at each step, so it takes no positions")
        if is_meant and (site.step in steps or (site.layers and run.model.over != "tokens")):
            one = arm.model_copy(update={"channels": (site.name,), "layers": site.layers or arm.layers})
            found.setdefault(site.step, []).extend(channel_writes(one, site.step))
    return found


def _batch(bench: Bench, cases: list[Case], arms: Sequence[NamedArm]) -> Trials:
    model, checks = bench.model, []
    shape = rollout(model, cases[:1], "recipient")
    onsets = _onsets(shape, cases[0], arms)

    def prepare(batch: list[Case]) -> Runner[Onset]:
        clean = {side: rollout(model, batch, side) for side in SIDES}

        def run(onset: Onset, rows: list[int]) -> Rollout:
            writes = [replace(one, site=in_the_prompt(one.site, model, batch[0].written)) for one in onsets[onset]]
            changed = run_arm(clean["recipient"].rows(rows), writes, donor=clean["donor"].rows(rows))
            (name, arm), _ = onset
            if arm is None:
                expected = clean[CLAIMS[name][0]].logits()[rows]  # type: ignore[index]
                checks.append(check_control(f"{bench.name} at every onset", name, changed, expected))
            return changed

        return run

    answers = decode(model, cases, list(onsets), prepare) if onsets else {}
    return checks + [
        Swap(case.id, name, step, shape.steps - step, getattr(arm, "strength", 1.0), *answer, case.aligned)
        for ((name, arm), step), found in answers.items()
        for case, answer in zip(cases, found, strict=True)
    ]


def table(trials: list[Row], by: Sequence[str] = ()) -> list[Row]:
    return intervention_table(trials, ["arm", *by, "step", "remaining"], OUTCOMES)


def sections(trials: list[Row], plan: Row, texts: Mapping[int | str, PairText]) -> list[Section]:
    """Pairs of unequal length take only some arms, so they stand apart, and arms compare on the same pairs."""
    trials, unequal = by_alignment(select(trials, kind="intervention"))
    (subset, pairs), axis = shown_subset(trials), swap_axis(plan)
    swapped = [row for row in trials if row["arm"] != "attenuation"]

    def tabled(rows: list[Row], by: Sequence[str] = ()) -> list[Row]:
        if plan["over"] != "tokens":
            return table(rows, by)
        return intervention_table(sorted(rows, key=lambda row: row[axis]), ["arm", *by, axis], OUTCOMES)

    swaps = tabled(swapped)
    tables = {"interventions": swaps}
    if unequal:
        tables["interventions_unequal_length"] = tabled(unequal, ["strength"])
    curves = sorted(select(swaps, subset=subset), key=lambda row: (row["arm"] in CLAIMS, row["outcome"] != "donor"))
    labels: Row = {"xlabel": swap_label(plan), "ylabel": "share of pairs, with 95% interval"}
    figure = figures.lines(curves, axis, series="outcome", panel="arm", **labels)
    answer, numbers = _halfway(swaps, subset, plan)
    text = (
        f"{numbers}\nEach panel shows whose answer comes out when one arm acts at one step, over {pairs}. A channel "
        "that is reread stays swapped from then on, and any other is written once. Recipient and donor share whatever "
        "is random in their initial state."
    )
    groups = _groups(swapped, plan, texts)
    arms = {"noise": f"{glossary.ARMS['noise']} The option noise gives its size, as a multiple of the state's."}
    drawn = {"interventions": figure}
    found = [Section("Every arm at every step", text, drawn, tables, answer, arms=arms, trials=groups)]
    if weakened := select(trials, arm="attenuation"):
        scaled = table(weakened, ["strength"])
        kept = select(scaled, subset=subset, outcome="recipient")
        words = {"step": swap_label(plan).replace("swap", "change"), "strength": "injection multiplied by"}
        figure = figures.heat_map(kept, "step", "strength", label="pairs that keep their answer", axis_labels=words)
        text = f"From one step on, the recipient's own injection is made weaker. The figure shows {pairs}."
        terms = {"strength": "The factor by which the injection is multiplied."}
        answer = _weakened(kept, plan)
        found.append(
            Section("A weaker injection", text, {"attenuation": figure}, {"attenuation": scaled}, answer, terms)
        )
    return found


def _weakened(kept: list[Row], plan: Row) -> str:
    steps = sorted({row["step"] for row in kept})
    middle = select(kept, step=steps[len(steps) // 2])
    rates = glossary.listed([f"{percent(row['rate'])} at strength {row['strength']:g}" for row in middle])
    return f"If the injection is weakened {step_in_words(middle[0], plan)}, the share of answers kept is {rates}."


def _groups(trials: list[Row], plan: Row, texts: Mapping[int | str, PairText]) -> list[TrialGroup]:
    axis = swap_axis(plan)
    by_site = sorted(group(trials, ["arm", axis]), key=lambda site: (site[0]["arm"] in CLAIMS, site[0][axis]))
    groups = []
    for key, rows in by_site:
        wanted = "recipient" if key["arm"] in ("identity", "reset", "noise") else "donor"
        groups.append(TrialGroup(key["arm"], step_in_words(rows[0], plan), wanted, rows, texts, "output"))
    return groups


def middle_rows(swaps: list[Row], subset: str) -> list[Row]:
    """Each arm's donor answers at the middle one of its steps, which is fixed before any outcome is seen."""
    by_arm = group(select(swaps, subset=subset, outcome="donor"), ["arm"])
    return [rows[len(rows) // 2] for _, rows in by_arm]


def _halfway(swaps: list[Row], subset: str, plan: Row) -> tuple[str, str]:
    """A plain sentence, and the numbers behind it."""
    rows = [row for row in middle_rows(swaps, subset) if row["arm"] not in CLAIMS]
    by_place = groupby(lambda row: step_in_words(row, plan), rows)
    rates = " ".join(f"For a swap {place}: {_by_arm(members)}." for place, members in by_place.items())
    alone = [row for row in rows if row["arm"].startswith("only ")]
    if len(alone) == 1 and not select(rows, arm="state"):  # the model's only channel, so this is all_channels again
        rows.remove(alone[0])
    if not rows:
        answer = "This run cannot single out a part of the state, since its swaps take either all of it or none."
        if alone:
            channel = glossary.words(alone[0]["arm"].removeprefix("only "))
            answer = f"The model has only one channel, its {channel}, so all that passes between its steps is there."
        return answer, "To find out which part of a channel matters, add an arm that is narrowed to that part."
    enough = [row["arm"].removeprefix("only ") for row in rows if row["total"] and row["low"] > 0.5]
    answer = "Halfway through the loop, no swap that was tried is shown to give the donor's answer in most pairs."
    if enough:
        names = glossary.listed([f"\u201c{glossary.words(name)}\u201d" for name in enough], "or")
        answer = f"Halfway through the loop, swapping {names} is enough to give the donor's answer in most pairs."
    return answer, f"This is how often each arm gives the donor's answer, halfway through its steps. {rates}"


def _by_arm(rows: list[Row]) -> str:
    return "; ".join(f"{row['arm']} in {in_words(row)}" for row in rows)
