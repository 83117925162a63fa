"""When the slots and the question disagree, whose answer comes out?

An arm names the channels that come from the donor. `feedback`: every slot. `question_kv`: the question's
cache while slots 2 onward are computed; slot 1 stays the recipient's. `answer_question`: the question after
which the slots are replayed to write the answer.
"""

from collections.abc import Collection
from dataclasses import dataclass

from toolz import groupby

from coconut_eval.data.pairs import conflict_pairs
from coconut_eval.looped import LoopedCoconut
from coconut_eval.settings import Channel
from coconut_eval.study.interchange import Outcome, PairRuns, check_reproduces, replayed, slot_site, slots_of
from coconut_eval.study.materials import Materials
from rlt.causal.checks import worst_checks
from rlt.causal.outcomes import NO_PAIRS, OUTCOMES, intervention_table
from rlt.causal.rates import in_words
from rlt.engine.arms import Write
from rlt.engine.rollouts import Rollout, run_arm
from rlt.mechanism.bench import Trials, shown_subset
from rlt.reporting import glossary
from rlt.reporting.diagram import Effect
from rlt.reporting.opening import INTERCHANGE, Loop, opening_of, worked_pair
from rlt.reporting.parts import PairText, TrialGroup
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, select, without_kind
from rlt.runs.run import Run
from rlt.runs.trials import Note, Trial

SWAPPED_BY = {"feedback": "feedback", "question": "question_kv"}  # for each channel, the arm that swaps it alone
SWAP = (
    "The model first computes its slots, and then writes its answer after the question and those slots. Each arm takes "
    "the slots, or the question at one of these two stages, from the donor."
)
OWN_ARM = "The parts that this run's option arms lists under this name are the donor's."


@dataclass(frozen=True)
class Listed(Trial):
    kind = "pair"
    pair: int | str
    recipient: str
    donor: str
    recipient_answer: str
    donor_answer: str
    hybrid_answer: str | None
    equal_length: bool


@dataclass(frozen=True)
class Conflict(Trial):
    kind = "intervention"
    arm: str
    outcome: Outcome


def arm_run(runs: PairRuns, channels: Collection[Channel]) -> Rollout:
    """Only slots pass from one run to another, so the two questions may have any lengths."""
    thinking = runs.donor if "feedback" in channels else runs.recipient
    if "question_kv" in channels:
        thinking = run_arm(runs.donor, [Write(slot_site(1), "first")], first=runs.recipient)
    return replayed(runs.donor if "answer_question" in channels else runs.recipient, slots_of(thinking))


def measure(materials: Materials, run: Run) -> Trials:
    settings = materials.settings
    if settings.takes_pairs and (settings.prompts or settings.data):
        pairs = materials.own_test_pairs
        used = (
            f"These are {len(pairs)} of the {len(materials.pairs)} pairs: the test split, up to pairs={settings.pairs}."
        )
        trials: list[Trial] = [Note(used)]
    else:
        pairs, trials = [pair.problems for pair in conflict_pairs("test", settings.pairs, settings.seed)], []

    def batch(rows: list[int]) -> Trials:
        runs = materials.pair_runs([pairs[row] for row in rows])
        yield from runs.solved
        for arm, channels in settings.arms.items():
            changed = arm_run(runs, channels)
            if not channels:
                yield check_reproduces(f"{arm} changes nothing", changed, runs.recipient)
            elif {"feedback", "answer_question"} <= set(channels):
                yield check_reproduces(f"{arm} reproduces the donor", changed, runs.donor)
            yield from (Conflict(arm, outcome) for outcome in runs.outcomes(changed))

    longer = []
    for pair in pairs:
        own, other = map(len, materials.prompts([pair.recipient, pair.donor]))
        longer.append(pair.recipient if own >= other else pair.donor)
        texts = pair.recipient.question, pair.donor.question, pair.recipient.answer, pair.donor.answer
        trials.append(Listed(pair.name, *texts, pair.hybrid_answer, own == other))
    return [*trials, *worst_checks(materials.in_batches(run, "conflict", longer, batch, copies=2))]


def analyse(trials: list[Row]) -> Report:
    interventions, pairs = select(trials, kind="intervention"), without_kind(trials, "pair")
    outcomes = [name for name in OUTCOMES if name != "hybrid" or pairs[0]["hybrid_answer"]]
    table, (subset, shown_pairs) = intervention_table(interventions, ["arm"], outcomes), shown_subset(interventions)
    (feedback,) = select(table, arm="feedback", subset="jointly_correct", outcome="donor")
    (question,) = select(table, arm="answer_question", subset="jointly_correct", outcome="recipient")
    finding, answer = NO_PAIRS, "This run cannot say whether the answer follows the slots or the question."
    if feedback["total"]:
        answer = _answer(feedback, question)
        finding = (
            f"The donor's slots give the donor's answer in {in_words(feedback)} jointly correct pairs, and "
            f"the recipient's slots keep its answer against the donor's question in {in_words(question)}."
        )
    sentences = [finding, *(row["text"] for row in select(trials, kind="note"))]
    if "hybrid" in outcomes:
        sentences.append(
            "Each donor has another sum and multiplier. The hybrid answer is the donor's sum times the recipient's "
            "multiplier."
        )
    tables = {"interventions": table}
    if unequal := {row["pair"] for row in select(pairs, equal_length=False)}:
        by_length = [row | {"equal_length": row["pair"] not in unequal} for row in interventions]
        tables["interventions_by_length"] = intervention_table(by_length, ["arm", "equal_length"], outcomes)
        sentences.append(
            f"In {len(unequal)} pairs the questions differ in length, so slots are replayed at other positions than "
            "they were computed for; a table sets those pairs apart."
        )
    answers = {key["pair"]: {row["arm"]: row["answer"] for row in rows} for key, rows in group(interventions, ["pair"])}
    tables["conflict_pairs"] = [row | answers[row["pair"]] for row in pairs]

    shown = select(table, subset=subset)
    headline = [
        key | {row["outcome"]: f"{row['count']}/{row['total']}" for row in rows}
        for key, rows in group(shown, ["arm", "subset"])
    ]
    text = " ".join([*sentences, f"The figure shows {shown_pairs}."])
    texts, by_arm = {row["pair"]: PairText.of(row) for row in pairs}, groupby("arm", interventions)
    meanings = {arm: glossary.arm_meaning(arm, {}) or OWN_ARM for arm in by_arm}
    terms = {arm: f"What the model answered under the arm {arm}." for arm in by_arm}
    groups = [
        TrialGroup(arm, "every slot", "recipient" if arm == "identity" else "donor", rows, texts)
        for arm, rows in by_arm.items()
    ]
    drawn = {"conflict": figures.outcome_bars(shown)}
    section = Section("Slots against question", text, drawn, tables, answer, terms, meanings, groups)
    summary = {"jointly_correct_pairs": feedback["total"], "feedback_donor_rate": feedback["rate"]}
    example = worked_pair(interventions, texts, SWAP, meanings | {"identity": "Nothing is swapped."}, "answer")
    effects = {
        channel: Effect(row) for channel, arm in SWAPPED_BY.items() for row in select(shown, arm=arm, outcome="donor")
    }
    roles = {name: channel.role for name, channel in LoopedCoconut.channels.items()}
    loop = Loop(dict(roles), LoopedCoconut.over, "step").row()
    where = f"at every slot at once and over {shown_pairs}. The question is swapped only while the slots are computed"
    opening = opening_of([loop], INTERCHANGE, example, effects, where)
    counts = {name: f"The pairs that gave {glossary.OUTCOMES[name]}." for name in outcomes}
    title = "Does the answer follow the slots or the question?"
    return Report(title, f"{answer}\n{finding}", summary, [section], headline, opening, headline_terms=counts)


def _answer(feedback: Row, question: Row) -> str:
    """`feedback` counts donor answers from the donor's slots, and `question` own answers after the donor's question."""
    if feedback["low"] > 0.5 and question["low"] > 0.5:
        return (
            "The answer follows the slots, the hidden vectors that the model feeds back to itself: given another "
            "problem's slots, it gives that problem's answer, even with its own question in view."
        )
    if feedback["high"] < 0.5 and question["high"] < 0.5:
        return "The slots do not decide the answer: in most pairs, the model does not answer as they would have it."
    return "Neither the slots nor the question is shown to decide the answer alone."
