"""The published study's figures for its GSM Coconut, each beside a run's own, with a verdict."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from scipy import stats

from rlt.causal.rates import rate
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, percent, select
from rlt.runs.trials import Trial

PROBLEMS, SOLVED, JOINTLY_CORRECT = 192, 191, 185
OUTCOMES = ("recipient", "donor", "hybrid")
CONFLICT = {  # the jointly correct pairs with each outcome
    "identity": (185, 0, 0),
    "feedback": (1, 158, 14),
    "question_kv": (2, 133, 20),
    "answer_question": (158, 2, 0),
    "feedback_and_answer_question": (0, 185, 0),
}
CONTROLS = ("identity", "feedback_and_answer_question")
# For each step: eligible problems, best slot, and the median ranks there of the value and of wrong values.
TRACE = {1: (210, 2, 3, 282.5), 2: (143, 4, 18, 263), 3: (70, 6, 21, 181)}
ALL_THREE_PROBLEMS, ALL_THREE_RANKS = 51, {1: 3, 2: 12, 3: 25}
# Published as 38.5%, 29.2% and 15.6%, which are these counts of the 192 problems.
READOUTS = {("probe", 6): 74, ("direct", 2): 56, ("native_jacobian", 2): 30}
STRONGEST_JACOBIAN = 30
HYBRID_EDITS = {"native_jacobian": 6, "task_jacobian": 0, "embedding": 0, "final_answer": 4}
NATIVE_LESS_EMBEDDING = {"difference": 0.0324, "low": 0.0108, "high": 0.0595}
LENS_PROMPTS = 128

LATENTS = 6

RANK_FACTOR, LEVEL = 2, 0.05
INCONCLUSIVE = "inconclusive"
AGREES, DIFFERS, TOO_FEW, NO_DATA, CONTROL = "agrees", "differs", "too few cases", "needs data=", "control"
RULE = (
    f"A rate agrees unless Fisher's exact test tells it from the published one at {LEVEL:.0%}, so agreement means only "
    "that these counts show no difference. A difference between arms agrees if the two 95% intervals overlap. An edit "
    "that worked in the study is inconclusive if it agrees but shows no effect here. A median rank, published "
    f"without an interval, agrees within a factor of {RANK_FACTOR}. A slot or a number of prompts agrees if it is the "
    "same. A figure from fewer than half the published cases gets no verdict. Nor does a control, which holds by "
    "construction, or a figure that needs GSM8K, in a run without it. The study's own problems and wordings are not "
    "public, so a difference may come from them."
)
TERMS = {
    "figure": "A number that the published study reports.",
    "measured": "The same number in this run.",
    "verdict": "Whether the two agree, by the rule above.",
}


@dataclass(frozen=True)
class Reproduction(Trial):
    kind = "reproduction"
    is_gsm: bool  # whether the checkpoint was named as the study's
    has_data: bool


def compared(report: Report, trials: list[Row]) -> Report:
    """The report of the study's experiments, led by the comparison."""
    (about,) = select(trials, kind="reproduction")
    tables, has_data = report.tables, about["has_data"]
    solved = select(trials, kind="solved", experiment="conflict")
    table = [*_conflict(tables, solved), *_trace(tables), *_lenses(tables, has_data), *_edits(tables, has_data)]
    counts = Counter(row["verdict"] for row in table)
    finding = f"Of the study's figures, {counts[AGREES]} agree with this run's and {counts[DIFFERS]} differ."
    if counts[INCONCLUSIVE]:
        finding += f" {counts[INCONCLUSIVE]} are inconclusive."
    if counts[TOO_FEW]:
        finding += f" {counts[TOO_FEW]} have too few cases here for a verdict."
    if counts[NO_DATA]:
        finding += f" {counts[NO_DATA]} need GSM8K's test problems, as data=FILE."
    if not about["is_gsm"]:
        finding += " The checkpoint is not gsm: unless it is a copy of that, this compares two models."
    if not report.summary.get("passed_gate", True):
        finding += " The model is below the required accuracy, so the rates describe only the pairs that it solves."
    section = Section("Beside the published study", f"{finding} {RULE}", tables={"reproduction": table}, terms=TERMS)
    summary = {"figures_agreeing": counts[AGREES], "figures_differing": counts[DIFFERS], **report.summary}
    return replace(
        report, finding=f"{finding}\n{RULE}", summary=summary, sections=[section, *report.sections], headline=table
    )


def _conflict(tables: dict[str, list[Row]], solved: list[Row]) -> Iterator[Row]:
    for name, key, count in (
        ("problems solved", "recipient_correct", SOLVED),
        ("jointly correct pairs", "jointly_correct", JOINTLY_CORRECT),
    ):
        yield beside_rate(name, count, PROBLEMS, rate(sum(row[key] for row in solved), len(solved)))
    for arm, counts in CONFLICT.items():
        for outcome, count in zip(OUTCOMES, counts, strict=True):
            (found,) = select(tables["interventions"], arm=arm, subset="jointly_correct", outcome=outcome)
            row = beside_rate(f"{arm}: {outcome} answer", count, JOINTLY_CORRECT, found)
            yield row | {"verdict": CONTROL} if arm in CONTROLS else row


def _trace(tables: dict[str, list[Row]]) -> Iterator[Row]:
    def found(table: str, subset: str, **where: int) -> Row:
        return next(iter(select(tables.get(table, []), subset=subset, **where)), {})

    for step, (cases, slot, rank, wrong) in TRACE.items():
        best, there = found("trace_best", "eligible", step=step), found("trace", "eligible", step=step, slot=slot)
        fewer, name = found("trace", "all_three_eligible", step=step, slot=slot), f"value {step}, slot {slot}"
        for row in (
            beside_value(f"value {step}: best slot", slot, cases, best, "slot"),
            beside_value(f"{name}: median rank", rank, cases, there, "median_rank"),
            beside_value(f"{name}: wrong values", wrong, cases, there, "wrong_median_rank"),
            beside_value(
                f"{name}: all three eligible", ALL_THREE_RANKS[step], ALL_THREE_PROBLEMS, fewer, "median_rank"
            ),
        ):
            yield _unless_measured(row, "trace" in tables)


def _lenses(tables: dict[str, list[Row]], has_data: bool) -> Iterator[Row]:
    for lens in ("native", "task"):
        prompts = max(row["prompts"] for row in select(tables["lens_stability"], lens=lens))
        verdict = AGREES if prompts == LENS_PROMPTS else DIFFERS
        row = _row(f"{lens} lens: prompts fitted", str(LENS_PROMPTS), str(prompts), verdict)
        yield _unless_measured(row, has_data or lens == "task")
    for (readout, slot), count in READOUTS.items():
        (found,) = select(tables["lens"], readout=readout, slot=slot)
        row = beside_rate(f"sum read by {readout}, slot {slot}", count, PROBLEMS, found)
        yield _unless_measured(row, has_data or readout != "native_jacobian")
    jacobians = [row for row in tables["lens"] if row["readout"].endswith("_jacobian")]
    strongest = max(jacobians, key=lambda row: row["rate"])
    row = beside_rate("sum read by the strongest J-lens on test", STRONGEST_JACOBIAN, PROBLEMS, strongest)
    yield _unless_measured(row, has_data)


def _edits(tables: dict[str, list[Row]], has_data: bool) -> Iterator[Row]:
    (random,) = select(tables["edits"], arm="random", subset="jointly_correct", outcome="hybrid")
    for arm, count in HYBRID_EDITS.items():
        (found,) = select(tables["edits"], arm=arm, subset="jointly_correct", outcome="hybrid")
        row = beside_rate(f"{arm} edit: hybrid answer", count, JOINTLY_CORRECT, found)
        row = _unless_effect(row, not count or found["count"] > random["count"])
        yield _unless_measured(row, has_data or arm in ("task_jacobian", "embedding"))
    (found,) = select(tables["edit_differences"], arm="native_jacobian", versus="embedding", subset="jointly_correct")
    published, measured = (
        f"{100 * row['difference']:.2f} points ({100 * row['low']:.2f} to {100 * row['high']:.2f})"
        if row["difference"] is not None
        else "no cases"
        for row in (NATIVE_LESS_EMBEDDING, found)
    )
    verdict = _by_intervals(NATIVE_LESS_EMBEDDING, found) if 2 * found["pairs"] >= JOINTLY_CORRECT else TOO_FEW
    row = _row("native_jacobian less embedding edit", published, measured, verdict)
    yield _unless_measured(_unless_effect(row, (found["low"] or 0) > 0), has_data)


def beside_rate(figure: str, count: int, total: int, found: Row) -> Row:
    verdict = TOO_FEW
    if 2 * found["total"] >= total:
        counts = [[count, total - count], [found["count"], found["total"] - found["count"]]]
        verdict = AGREES if stats.fisher_exact(counts).pvalue >= LEVEL else DIFFERS
    return _row(figure, _rate_text(rate(count, total)), _rate_text(found), verdict)


def beside_value(figure: str, published: float, cases: int, row: Row, column: str) -> Row:
    found, problems, verdict = row.get(column), row.get("problems", 0), TOO_FEW
    factor = 1 if column == "slot" else RANK_FACTOR
    if found is not None and 2 * problems >= cases:
        verdict = AGREES if published / factor <= found <= published * factor else DIFFERS
    measured = "no cases" if found is None else f"{found:g} ({problems} problems)"
    return _row(figure, f"{published:g} ({cases} problems)", measured, verdict)


def _by_intervals(published: Row, found: Row) -> str:
    return AGREES if found["low"] <= published["high"] and published["low"] <= found["high"] else DIFFERS


def _rate_text(row: Row) -> str:
    if not row["total"]:
        return "no cases"
    return f"{row['count']}/{row['total']} ({percent(row['low'])} to {percent(row['high'])})"


def _row(figure: str, published: str, measured: str, verdict: str) -> Row:
    return {"figure": figure, "published": published, "measured": measured, "verdict": verdict}


def _unless_effect(row: Row, has_effect: bool) -> Row:
    """The study's effects are so small that a run without any may not differ from them."""
    return row if has_effect or row["verdict"] != AGREES else row | {"verdict": INCONCLUSIVE}


def _unless_measured(row: Row, measured: bool) -> Row:
    """Without GSM8K, the native lens is fitted on stories, and so is not the study's."""
    return row if measured else row | {"measured": None, "verdict": NO_DATA}
