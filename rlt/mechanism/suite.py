"""Run the experiments on any `Looped` model: refuse what cannot work, measure the rest, and give one report."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from typing import Any, get_args

import torch
from toolz import unique

from rlt.causal.checks import check_disjoint, worst_checks
from rlt.engine import tails
from rlt.engine.cases import Case, at_decision, encode, in_split, require_distinct, rollout
from rlt.engine.looped import Channel, Looped
from rlt.engine.pairs import SPLITS, Pair, check_splits, thin_out
from rlt.engine.rollouts import tensors_in
from rlt.mechanism import (
    baseline,
    depth,
    described,
    edit,
    exits,
    heads,
    jacobians,
    lens,
    look,
    patch,
    probe,
    subspace,
    swaps,
)
from rlt.mechanism.bench import Bench, Trials, state_labels
from rlt.mechanism.report import analyse
from rlt.mechanism.settings import Experiment, Options
from rlt.runs.memory import FLOAT_BYTES, require_room
from rlt.runs.provenance import digest
from rlt.runs.results import Results, select
from rlt.runs.run import Analysis, Run, execute
from rlt.runs.trials import Note, Trial, as_rows
from rlt.runs.weights import evaluation_mode, fingerprint
from rlt.seeding import derive
from rlt.settings import RunSettings

ON_PAIRS: list[str] = [name for name in get_args(Experiment) if name != "look"]
ROLES = ("model", "control")
JACOBIAN_COPIES = 5  # two halves, the batch that is being added, and their copies on the way to a file


@dataclass(frozen=True)
class Plan(Trial):
    kind = "plan"
    model: str
    control: str | None
    experiments: Sequence[str]
    recurrences: int | None
    dtype: str
    gate: float
    over: str
    step_name: str
    grid: bool
    position: int | None


def lacks_channel(channels: Mapping[str, Channel], experiment: str) -> str | None:
    """Why an experiment cannot run on a model with these channels, or None. This needs no weights."""
    roles = {channel.role for channel in channels.values()}
    if experiment in ("injection", "state") and "reread" not in roles:
        return (
            "it has no channel that is reread, and so no injection to set against its state (swap is the counterpart)"
        )
    if experiment in ("state", "edit", "subspace") and "carried" not in roles:
        return "it has no carried channel, since no step rewrites what an earlier one left"
    return None


def refusal(model: Looped, experiment: str) -> str | None:
    """Why an experiment cannot run on this model, or None."""
    if reason := lacks_channel(model.channels, experiment):
        return reason
    if experiment == "edit" and not model.offers("unembed"):
        return "it has no `unembed`, which gives an edit its direction"
    if experiment == "patch" and not (model.output or patch.residuals(model)):
        return "it has neither a carried channel nor an activation named residual"
    return None


def run_suite(
    command: str,
    settings: RunSettings,
    options: Options,
    models: Mapping[str, Looped],
    pairs: Sequence[Pair],
    experiments: Sequence[str] = ON_PAIRS,
    hashes: Mapping[str, str] | None = None,
    held: Sequence[Any] = (),
    about: Sequence[Trial] = (),
    analysis: Analysis = analyse,
) -> Results:
    """`options.experiment`, or for `all` those of `experiments` that apply, on the first of the named `models`.

    A second model is a control, for lenses and patching. `hashes` and `held` are as for `execute`. `about` joins the
    trials, for an `analysis` that adds to the report.
    """
    name, model = next(iter(models.items()))
    asked: list[str] = list(experiments) if options.experiment == "all" else [options.experiment]
    refused = {one: f"{one} does not apply to {name}: {why}" for one in asked if (why := refusal(model, one))}
    if options.experiment in refused:
        raise ValueError(f"experiment={refused[options.experiment]}")
    check_splits(pairs)
    used = thin_out(pairs, options.pairs)
    cases = [[encode(pair, one.prompter, settings.seed, one.max_tokens) for pair in used] for one in models.values()]
    for own in cases:
        require_distinct(own)
    refused |= _without_pairs(cases[0], asked, options)
    names = [one for one in asked if one not in refused]
    sizes = ", ".join(f"{len(in_split(cases[0], split))} {split}" for split in SPLITS)
    surplus = sum(pair.split == "test" for pair in pairs) - len(in_split(cases[0], "test"))
    unused = f" {surplus} more test pairs were not used, because of pairs={options.pairs}." if surplus else ""
    notes = [Note(f"The splits hold {sizes} pairs.{unused}"), *(Note(f"{text}.") for text in refused.values())]
    own_arms: dict[str, Any] = {**options.arms, **options.extra_arms}
    about = [*about, *described.model(name, model)]
    about += [described.OwnArm(label, described.arm_meaning(arm)) for label, arm in own_arms.items()]
    hashes = {"pairs": digest([astuple(pair) for pair in used]), **(hashes or {})}

    def measure(run: Run) -> Trials:
        benches = [
            Bench(one, label, run, options.batch_size, state_labels(one, _prompts(one, own, options)), role)
            for (label, one), own, role in zip(models.items(), cases, ROLES, strict=False)
        ]
        with torch.no_grad(), model.fast_products():
            return worst_checks(as_rows([*about, *notes, *_measure(benches, cases, names, options, settings.seed)]))

    with ExitStack() as modes:
        for role, (label, one), own in zip(ROLES, models.items(), cases, strict=False):
            modes.enter_context(evaluation_mode(one.module))
            _require_room(label, one, own, names, options)
            hashes[f"{role}_weights"] = fingerprint(one.module.state_dict())
            hashes[f"{role}_tokens"] = digest([(case.recipient, case.donor) for case in own])
        label = f"{command.removesuffix('_eval')}-{name.rpartition('/')[2]}-{options.experiment}"
        return execute(command, settings, measure, analysis, label=label, hashes=hashes, held=held)


def _without_pairs(cases: list[Case], asked: list[str], options: Options) -> dict[str, str]:
    """The experiments of `all` for which these pairs are too few. One that was asked for by name is refused."""
    if options.experiment == "look":
        return {}
    if not any(case.recipient != case.donor for case in in_split(cases, "test")):
        raise ValueError(
            "there is no test pair of two prompts with different tokens, and results are reported on those"
        )
    if options.experiment in ("state", "injection") and not any(case.aligned for case in in_split(cases, "test")):
        first = in_split(cases, "test")[0]
        raise ValueError(
            f"experiment={options.experiment} needs test pairs of equal token length, and there is none; the first, "
            f"{first.pair.recipient[:60]!r}, has {len(first.recipient)} and {len(first.donor)} tokens"
        )
    needs = {"probe": probe.require_labels, "subspace": subspace.require_labels, "edit": edit.require_splits}
    left_out = {}
    for name in needs.keys() & asked:
        try:
            needs[name](cases)
        except ValueError as error:
            if options.experiment != "all":
                raise
            left_out[name] = f"{name} was left out, since {error}"
    return dict(sorted(left_out.items()))


def _prompts(model: Looped, cases: list[Case], options: Options) -> list[Sequence[int]]:
    looked = [] if options.prompt is None else [model.prompter.prompt(options.prompt)]
    if looked and not 0 < len(looked[0]) <= (model.max_tokens or len(looked[0])):
        raise ValueError(f"the prompt has {len(looked[0])} tokens, and the model takes 1 to {model.max_tokens}")
    used = in_split(cases, "calibration") if looked else cases
    return [*looked, *(case.recipient for case in used), *(case.donor for case in used)]


@torch.no_grad()
def _require_room(name: str, model: Looped, cases: list[Case], experiments: list[str], options: Options) -> None:
    """Beside the weights, which are loaded by now."""
    _prompts(model, cases, options)
    if not cases:
        return
    run = rollout(model, [max(cases, key=lambda case: len(case.recipient))], "recipient")
    state = run.state(min(1, run.steps))
    carried = tensors_in([getattr(state, channel) for channel in model.with_role("carried")])
    kept = 3 * run.steps  # states: the recipient's, the donor's and an arm's
    if "patch" in experiments:
        kept += len(run.sites(patch.residuals(model)))
    if {"patch", "edit"} & set(experiments) and tails.is_offered(model):
        kept += 2 * sum(len(run.attention_calls(step)) for step in range(run.steps + 1))  # keys and values
    needed = min(options.batch_size, len(cases)) * kept * sum(tensor.nbytes for tensor in carried)
    require_room(f"a batch for {name}", needed, "lower batch_size", model.device)
    if {"lens", "edit", "look"} & set(experiments) and _has_jacobians(model, cases, options):
        needed = JACOBIAN_COPIES * run.steps * carried[0].shape[-1] ** 2 * FLOAT_BYTES
        require_room(f"the Jacobian lens of {name}", needed, "use fewer steps, or lens.jacobian=false")


def _has_jacobians(model: Looped, cases: list[Case], options: Options) -> bool:
    return options.lens.jacobian and not refusal(model, "edit") and len(in_split(cases, "calibration")) > 1


def _measure(benches: list[Bench], cases: list[list[Case]], names: list[str], options: Options, seed: int) -> Trials:
    bench, trials = benches[0], _plan(benches, cases[0], names, options)
    if "look" in names:
        assert options.prompt
        fitted = None
        if _has_jacobians(bench.model, cases[0], options):
            fitted, agreement = jacobians.fit(bench, in_split(cases[0], "calibration"), options.lens)
            trials += agreement
        return [*trials, *look.measure(bench, options.prompt, options.top, derive(seed, "look"), fitted)]

    by_head = "patch" in names and (names == ["patch"] if options.by_head is None else options.by_head)
    splits = {"test"}
    splits |= {"validation"} if by_head or {"lens", "edit", "subspace"} & set(names) else set()
    splits |= {"calibration"} if "subspace" in names else set()
    informed = []
    for one, own in zip(benches, cases, strict=True):
        rows, found = baseline.measure(one, in_split(own, *splits))
        trials += rows
        informed.append(found)
    test = in_split(informed[0], "test")
    if "depth" in names:
        once = list(unique(test, key=lambda case: case.recipient))  # a recipient may have several donors
        trials += depth.measure(bench, once, options.draws)
        trials += exits.measure(bench, at_decision(once, bench.model)) if bench.model.offers("exit_chance") else []
    if {"swap", "injection", "state"} & set(names):
        swapped = swaps.measure(bench, test, swaps.arms_of(bench.model, names, options))
        trials += swapped
        if unused := len(test) - len({row["pair"] for row in select(swapped, kind="intervention")}):
            trials.append(Note(f"{unused} of the {len(test)} test pairs differ in their last token, so no swap fits."))
    if {"injection", "state"} & set(names) and (others := " and ".join(swaps.left_behind(bench.model))):
        trials.append(
            Note(f"The arm injection leaves {others} behind; the verdict uses the arm input, which does not.")
        )
    if "probe" in names:
        trials += probe.measure(bench, cases[0], seed, options.position)
    if {"patch", "lens", "edit", "subspace"} & set(names):
        decisions = [at_decision(own, one.model) for one, own in zip(benches, informed, strict=True)]
        trials += _lost(benches, informed, decisions)
        if "subspace" in names:
            trials += subspace.measure(bench, decisions[0], options.subspace, seed, options.position)
        if "patch" in names:
            trials += _patches(benches, decisions, by_head)
        if {"lens", "edit"} & set(names):
            for one, own, readable in zip(benches, cases, decisions, strict=True):
                trials += _lenses(one, own, readable, options)
    return trials


def _plan(benches: list[Bench], cases: list[Case], names: list[str], options: Options) -> list:
    bench, *controls = benches
    model = bench.model
    steps = model.steps(torch.tensor(_prompts(model, cases, options)[:1])) if model.step_name == "recurrence" else None
    dtype = str(model.dtype).removeprefix("torch.")
    control = controls[0].name if controls else None
    prompts = {
        split: [text for case in in_split(cases, split) for text in case.pair.prompts.values()] for split in SPLITS
    }
    plan = Plan(
        bench.name,
        control,
        names,
        steps,
        dtype,
        options.gate,
        model.over,
        model.step_name,
        model.grid,
        options.position,
    )
    return [plan, check_disjoint(**prompts)]


def _lost(benches: list[Bench], cases: list[list[Case]], decisions: list[list[Case]]) -> list[Note]:
    return [
        Note(
            f"For {bench.name}, {lost} test pairs have no token that tells their answers apart, as one answer starts "
            "the other; ranks, lenses, subspaces and patching leave them out."
        )
        for bench, own, readable in zip(benches, cases, decisions, strict=True)
        if (lost := len(in_split(own, "test")) - len(in_split(readable, "test")))
    ]


def _patches(benches: list[Bench], decisions: list[list[Case]], by_head: bool) -> Trials:
    """With a control model, only the pairs that both models can read, and that align in both or in neither."""
    shared = set.intersection(*({(case.pair.key, case.aligned) for case in own} for own in decisions))
    trials: list = []
    for bench, own in zip(benches, decisions, strict=True):
        cases = [case for case in own if (case.pair.key, case.aligned) in shared]
        trials += patch.measure(bench, in_split(cases, "test"))
        trials += heads.measure(bench, cases) if by_head and trials else []
    return trials or [Note("Nothing was patched: no test pair can be read in every model.")]


def _lenses(bench: Bench, cases: list[Case], decisions: list[Case], options: Options) -> Trials:
    test = in_split(decisions, "test")
    if not _has_jacobians(bench.model, cases, options):
        why = refusal(bench.model, "edit") or "they need two calibration pairs or more, and lens.jacobian=true"
        return [
            *lens.measure(bench, test, None),
            Note(f"There is no Jacobian lens and no edit for {bench.name}: {why}."),
        ]
    fitted, agreement = jacobians.fit(bench, in_split(cases, "calibration"), options.lens)
    edits = edit.measure(bench, decisions, fitted, options.lens) if bench.inner else []
    readings: Trials = [*agreement, *lens.measure(bench, test, fitted)]
    if not edits:
        why = "that needs validation pairs, and a step after the edit"
        return [*readings, Note(f"No lens direction was edited in {bench.name}: {why}.")]
    return [*readings, *edits]
