"""`python -m huginn_eval.matched`: train at the RLT's size, then set the carried state against the input."""

from dataclasses import replace

import torch

from huginn_eval.depth.looped import LoopedDepth
from huginn_eval.families import CLASSES, model_class
from huginn_eval.prompts import programs
from huginn_eval.settings import MatchedSettings
from huginn_eval.training.run import fit_and_save, history_section, require_room
from rlt.causal.checks import worst_checks
from rlt.causal.gate import gate_failure
from rlt.causal.rates import in_words, rate
from rlt.engine.cases import encode
from rlt.engine.prompters import Tokenized
from rlt.mechanism import baseline, swaps, verdict
from rlt.mechanism.bench import Bench, state_labels
from rlt.mechanism.settings import CONTROLS, ROLE_ARMS
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, select
from rlt.runs.run import Run, execute
from rlt.runs.trials import as_rows
from rlt.settings import GATE

SUPERVISION = "The register's value is supervised after every operation, at a random depth, with gradients through {}."
GRADIENTS = {"huginn": "the last recurrences only", "ouro": "every recurrence"}
BATCH_SIZE = 256


def compare(settings: MatchedSettings) -> Results:
    """Every swap is tried on pairs that differ in a prefix of each length."""
    require_room(settings)
    prefixes = range(1, settings.length + 1)
    pairs = {n: programs.matched_pairs(settings.pairs, settings.length, n, settings.seed) for n in prefixes}

    def measure(run: Run) -> list[Row]:
        model, trials = fit_and_save(settings, run)
        looped = LoopedDepth(model, settings.recurrences)
        looped.prompter = Tokenized(programs.tokenizer())
        swapped = ("state", "injection") if looped.with_role("reread") else ("state",)
        arms = [(name, ROLE_ARMS.get(name)) for name in (*CONTROLS, *swapped)]
        for prefix, part in pairs.items():
            cases = [encode(pair, looped.prompter, settings.seed, None) for pair in part]
            labels = state_labels(looped, [case.recipient for case in cases])
            bench = Bench(looped, settings.family, run, BATCH_SIZE, labels, f"prefix-{prefix}")
            with torch.no_grad():
                clean, cases = baseline.measure(bench, cases)
                for row in as_rows(clean) + swaps.measure(bench, cases, arms):
                    if row["kind"] != "check":
                        row.update(differs=prefix, pair=f"{prefix}-{row['pair']}")
                    trials.append(row)
        return worst_checks(trials)

    hashes = {"pairs": digest([pair.key for part in pairs.values() for pair in part])}
    label, held = f"{settings.family}-matched", [model_class(settings.family)]
    return execute("huginn_eval.matched", settings, measure, analyse, label=label, hashes=hashes, held=held)


def analyse(trials: list[Row]) -> Report:
    (about,), pairs = select(trials, kind="model"), select(trials, kind="pair")
    accuracy = rate(sum(row["recipient_correct"] + row["donor_correct"] for row in pairs), 2 * len(pairs))
    family = about.get("family", "huginn")  # format 1 had no other
    conflict, numbers = verdict.section(trials)
    if failure := gate_failure(f"This {CLASSES[family]}", accuracy, GATE):
        conflict, numbers = replace(conflict, answer="", text=failure), dict.fromkeys(numbers)
    swapped = select(trials, kind="intervention")
    # The matched study has one name, `input`, for the input channel of every model.
    table = [
        row | {"arm": "input" if row["arm"] == "injection" else row["arm"]}
        for row in swaps.table(swapped, ["differs"] if "differs" in swapped[0] else [])
    ]
    text = "The arm state gives the recipient the donor's state once, and input its injection from that step on."
    if not select(table, arm="input"):
        text = "The arm state gives the recipient the donor's state once. This model never rereads its input."
    if "differs" in swapped[0]:  # in a run of format 1, it may not be: its pairs differ anywhere
        text += " A pair differs only in its first few operations, and the verdict above is over all numbers of those."
    summary = {key: about[key] for key in ("parameters", "examples", "steps")} | numbers
    supervision = SUPERVISION.format(GRADIENTS[family])
    summary |= {"accuracy": accuracy["rate"], "supervision": supervision, "loop_steps": about["recurrences"]}
    sections = [
        conflict,
        Section("Interventions", text, tables={"interventions": table}),
        history_section(trials),
    ]
    finding = failure or f"{conflict.answer}\nTest accuracy is {in_words(accuracy)}. {conflict.text}"
    title = f"{CLASSES[family]} in the matched comparison"
    return Report(title, finding, summary, sections, conflict.tables.get("memory", []))
