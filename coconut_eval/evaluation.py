"""An evaluation: load, check the inputs, and run the study's presets or one of the engine's experiments."""

from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from toolz import dissoc, groupby

from coconut_eval import stories
from coconut_eval.data import minimal_pairs
from coconut_eval.data.pairs import ProblemPair
from coconut_eval.data.problems import Problem
from coconut_eval.experiments import accuracy, conflict, edit, lens, slots, steps, trace
from coconut_eval.experiments.gate import gated
from coconut_eval.families.codi import CodiVocabulary
from coconut_eval.latent.model import blind_caveat
from coconut_eval.loading.checkpoints import load
from coconut_eval.loading.sources import GSM
from coconut_eval.looped import LoopedCoconut
from coconut_eval.settings import EvaluationSettings
from coconut_eval.study import published
from coconut_eval.study.materials import Materials
from rlt.engine.pairs import thin_out
from rlt.mechanism import described, report, suite
from rlt.mechanism.bench import Trials
from rlt.mechanism.settings import Options
from rlt.reporting.opening import INTERCHANGE, Described, opening_of, setting_of
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, select
from rlt.runs.run import Run, execute
from rlt.runs.trials import Trial, as_rows
from rlt.runs.weights import fingerprint
from rlt.settings import GATE

COMMAND = "coconut_eval"
PRESETS = {
    "accuracy": accuracy,
    "conflict": conflict,
    "trace": trace,
    "lens": lens,
    "edit": edit,
    "slots": slots,
    "steps": steps,
}
# The numbers that a preset unembeds. An edit's answers are among the products.
_PRODUCTS = [*slots.CANDIDATES["sum"], *slots.CANDIDATES["product"]]
UNEMBEDDED = {"lens": list(stories.SUMS), "edit": _PRODUCTS, "slots": _PRODUCTS}
READING = {"trace", "lens", "edit", "slots", "probe", "subspace", "look"}  # the experiments that read slots
STORIES = "Each is a short story that asks for (a + b) * c, sometimes with further numbers added or taken away."
WHAT_CODI_READS = (
    " A CODI slot is the projector's output, which the head does not read. So direct unembedding (the logit lens) "
    "reads the hidden state before the projector. Swaps, edits, probes, subspaces and the Jacobian and coda lenses "
    "take the slot itself."
)


@dataclass(frozen=True)
class About(Trial):
    kind = "study"
    experiments: list[str]  # of the published study
    latents: int
    blind_share: float
    gate: float
    family: str
    caveats: str


def run(experiment: str = "all", **options: Any) -> Results:
    """The command as a call: `run("lens", checkpoint="gsm", lens={"most": 64}, logger="none")`."""
    return evaluate(EvaluationSettings.model_validate({"experiment": experiment, **options}))


def evaluate(settings: EvaluationSettings) -> Results:
    options = None if settings.presets else settings.for_engine()
    loading = settings.model_dump(include={"latents", "heads", "device", "check_code", "base", "lora_alpha"})
    model = load(settings.checkpoint, **loading)
    if model.latents < 2 and settings.experiment != "accuracy":
        raise ValueError(f"Only experiment=accuracy runs with {model.latents} latents; the others need 2.")
    if settings.experiment == "reproduce" and model.latents != published.LATENTS:
        raise ValueError(f"The study's Coconut has {published.LATENTS} latents, and this one has {model.latents}.")
    materials = Materials(model, settings)
    presets, caveats = _readable_presets(materials)
    if isinstance(model.vocabulary, CodiVocabulary) and READING & {settings.experiment, *presets}:
        caveats += WHAT_CODI_READS
    study = About(presets, model.latents, model.blind_share, settings.gate, model.vocabulary.FAMILY, caveats)
    about: list[Trial] = [study, *materials.variations]
    if settings.experiment == "reproduce":
        about.append(published.Reproduction(settings.checkpoint in ("gsm", GSM), bool(settings.data)))
    hashes = {"tokenizer": digest(model.vocabulary.tokenizer.get_vocab())}
    hashes["architecture"] = digest([model.architecture(), model.vocabulary.end_of_text])
    if settings.takes_pairs and settings.data:
        hashes["variations"] = digest(as_rows(materials.variations))
    if options:
        return _run_engine(materials, options, about, hashes)
    return _run_presets(materials, presets, about, hashes)


def _readable_presets(materials: Materials) -> tuple[list[str], str]:
    """Those that the model's tokens allow, and a sentence on the others. Only `all` goes on without some."""
    settings = materials.settings
    # For each preset that cannot run, the first of its numbers that the tokenizer splits.
    unreadable = {}
    for name in settings.presets:
        if number := materials.first_split(UNEMBEDDED.get(name, ())):
            unreadable[name] = number
    if not unreadable:
        return settings.presets, ""
    reason = f"numbers are read from slots as tokens, and this model has no single token for {min(unreadable.values())}"
    if settings.experiment != "all":
        raise ValueError(f"experiment={settings.experiment} cannot run: {reason}. Try experiment=probe.")
    readable = [name for name in settings.presets if name not in unreadable]
    return readable, f" Not run: {', '.join(unreadable)}, since {reason}."


def _run_engine(materials: Materials, options: Options, about: list[Trial], hashes: dict[str, str]) -> Results:
    model, settings = materials.model, materials.settings
    if settings.prompt:
        materials.prompts([Problem(settings.prompt, (), "", "the prompt")])
    pairs = [] if settings.experiment == "look" and not settings.lens.jacobian else materials.pairs
    materials.require_room(map(ProblemPair.of, thin_out(pairs, settings.pairs)))
    models = {Path(settings.checkpoint).absolute().name: LoopedCoconut(model, settings.max_new_tokens)}
    hashes = hashes | {"weights": materials.weights, "latents": digest(model.latents)}
    return suite.run_suite(
        COMMAND, settings, options, models, pairs, hashes=hashes, held=model.code(), about=about, analysis=analyse
    )


def _run_presets(materials: Materials, presets: list[str], about: list[Trial], hashes: dict[str, str]) -> Results:
    settings = materials.settings

    def measure(run: Run) -> Trials:
        name = Path(settings.checkpoint).absolute().name
        trials: list[Trial | Row] = [*about, *described.model(name, materials.looped), _task(settings)]
        trials.append(materials.check_splits())
        with torch.no_grad():
            for preset in presets:
                for row in as_rows(PRESETS[preset].measure(materials, run)):
                    row["experiment"] = preset
                    trials.append(row)
        return trials

    label = f"coconut-{settings.experiment}"
    hashes = hashes | _check_inputs(materials, presets)
    return execute(COMMAND, settings, measure, analyse, label=label, hashes=hashes, held=materials.model.code())


def _task(settings: EvaluationSettings) -> Described:
    if not (settings.data or settings.prompts):
        return Described("The task", f"The problems are generated. {STORIES}")
    text = "The problems come from the files that the command names. Lenses, edits and slot swaps use generated ones."
    return Described("The task", f"{text} {STORIES}")


def _check_inputs(materials: Materials, presets: list[str]) -> dict[str, str]:
    """Refuse what would fail later, before measuring. Gives the hashes of all that the presets read."""
    settings, hashes = materials.settings, {"weights": materials.weights}
    used = list(materials.problems) if {"accuracy", "trace"} & set(presets) or not settings.data else []
    if {"lens", "edit"} & set(presets):
        used += [problem for problems in materials.lens_problems.values() for problem in problems]
        if settings.lens.fits:
            halves = (fit for start in materials.lens_starts.values() for fit in start)
            hashes["lenses"] = fingerprint({str(index): fit.total for index, fit in enumerate(halves)})
    if settings.takes_pairs and (settings.prompts or settings.data):
        materials.require_room(materials.own_test_pairs)
        hashes["pairs"] = digest([astuple(pair) for pair in materials.pairs])
    materials.prompts(used)
    hashes["data"] = digest([materials.model.latents, *((one.question, one.steps, one.answer) for one in used)])
    return hashes


def analyse(trials: list[Row]) -> Report:
    (about,) = select(trials, kind="study")
    found = _join_presets(trials, about) if about["experiments"] else report.analyse(trials)
    if select(trials, kind="reproduction"):
        found = published.compared(found, trials)
    caveats = about.get("caveats", "") + blind_caveat(about["blind_share"])
    made = [minimal_pairs.section(trials)] if select(trials, kind="variation") else []
    details = (" ".join([found.details, *(section.text for section in made)]) + caveats).strip()
    setting = {**found.opening.setting, **({"Limits": caveats.strip()} if caveats else {})}
    return replace(
        found,
        opening=replace(found.opening, setting=setting),
        finding=f"{found.answer}\n{details}".strip(),
        summary={"latents": about["latents"], **found.summary},
        sections=found.sections + made,
    )


def _join_presets(trials: list[Row], about: Row) -> Report:
    """In the whole study, the conflict between slots and question gives the answer, the opening and the headline."""
    reports, family = {}, about.get("family", "Coconut")
    by_experiment = groupby(lambda row: row.get("experiment"), trials)
    for name in about["experiments"]:
        own = [dissoc(row, "experiment") for row in by_experiment.get(name, [])]
        reports[name] = gated(PRESETS[name].analyse(own), name, own, about.get("gate", GATE))
    summary = {key: value for one in reports.values() for key, value in one.summary.items()}
    if "passed_gate" in summary:
        summary["passed_gate"] = all(one.summary.get("passed_gate", True) for one in reports.values())
    main = reports.get("conflict", next(iter(reports.values())))
    title, finding = f"{family}: {main.title}", main.finding
    if len(reports) > 1:
        details = [one.details or one.answer for one in list(reports.values())[:2] if one.details or one is not main]
        title = f"What travels around {family}'s loop?"
        finding = f"{main.answer}\n{' '.join([*details, *lens.noise_sentences(trials)])}"
    sections = [section for one in reports.values() for section in one.sections]
    opening = main.opening if main.opening.loop else opening_of(trials, None, main.opening.example)
    opening = replace(opening, setting=setting_of(trials, INTERCHANGE if "passed_gate" in summary else None))
    return replace(main, title=title, finding=finding, summary=summary, sections=sections, opening=opening)
