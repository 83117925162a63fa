"""When the slots and the question disagree, whose answer comes out?

An arm names the channels that come from the donor. `feedback`: every slot. `question_kv`: the question's
cache while slots 2 onward are computed; slot 1 stays the recipient's. `answer_question`: the question after
which the slots are replayed to write the answer.
"""

from collections.abc import Collection

from coconut_eval import loop
from coconut_eval.model import Coconut
from coconut_eval.pairs import Clean, conflict_pairs
from coconut_eval.settings import Channel
from coconut_eval.study import Study
from rlt.causal.checks import check, largest_difference, worst_checks
from rlt.causal.outcomes import OUTCOMES, intervention_table
from rlt.causal.rates import in_words
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, select, without_kind
from rlt.runs.run import Run

TOLERANCE = 1e-3  # of the largest output: a replay takes all slots in one pass, and so rounds differently
NO_PAIR = "No pair qualifies: the model solves no recipient together with its donor"


def interchange(
    model: Coconut, recipient: Clean, donor: Clean, channels: Collection[Channel]
) -> tuple[loop.State, loop.Slots]:
    """The state after the latents, and the slots in it, when `channels` are the donor's."""
    slots = (donor if "feedback" in channels else recipient).slots
    if "question_kv" in channels:
        crossed = recipient.states[0]._replace(question=donor.states[0].question)
        _, slots = loop.think(model.network, crossed, model.latents)
    question = (donor if "answer_question" in channels else recipient).states[0]
    return loop.advance(model.network, question, slots)[0], slots


def check_reproduces(name: str, state: loop.State, expected: loop.State) -> Row:
    error = largest_difference(state.output, expected.output) / expected.output.abs().max().item()
    return check(f"{name} (relative, after the last latent)", error, TOLERANCE)


def measure(study: Study, run: Run) -> list[Row]:
    settings = study.settings
    pairs = conflict_pairs("test", settings.pairs, settings.seed)

    def batch(rows: list[int]) -> list[Row]:
        members = [pairs[row] for row in rows]
        recipient, donor, solved = study.clean_pairs(members)
        trials = []
        for arm, channels in settings.arms.items():
            state, slots = interchange(study.model, recipient, donor, channels)
            if not channels:
                trials.append(check_reproduces(f"{arm} changes nothing", state, recipient.states[-1]))
            elif {"feedback", "answer_question"} <= set(channels):
                trials.append(check_reproduces(f"{arm} reproduces the donor", state, donor.states[-1]))
            solutions = study.model.answer(state, slots, settings.max_new_tokens)
            trials += [
                {"kind": "intervention", "arm": arm} | pair.trial(solution, both)
                for pair, solution, both in zip(members, solutions, solved, strict=True)
            ]
        return trials

    measured = study.in_batches(run, "conflict", [pair.recipient.problem for pair in pairs], batch, copies=2)
    return [*({"kind": "pair"} | pair.describe() for pair in pairs), *worst_checks(measured)]


def analyse(trials: list[Row]) -> Report:
    interventions = select(trials, kind="intervention")
    table = intervention_table(interventions, ["arm"])
    (feedback,) = select(table, arm="feedback", subset="jointly_correct", outcome="donor")
    (question,) = select(table, arm="answer_question", subset="jointly_correct", outcome="recipient")
    subset = "jointly_correct" if feedback["total"] else "all"
    if feedback["total"]:
        finding = (
            f"The donor's slots give the donor's answer in {in_words(feedback)} jointly correct pairs, and "
            f"the recipient's slots keep its answer against the donor's question in {in_words(question)}."
        )
    else:
        finding = f"{NO_PAIR}, so the channel conflict shows nothing."

    shown = select(table, subset=subset)
    headline = [
        key
        | {"subset": subset}
        | {name: f"{row['count']}/{row['total']}" for name, row in zip(OUTCOMES, rows, strict=True)}
        for key, rows in group(shown, ["arm"])
    ]
    answers = {key["pair"]: {row["arm"]: row["answer"] for row in rows} for key, rows in group(interventions, ["pair"])}
    pairs = [row | answers[row["pair"]] for row in without_kind(trials, "pair")]
    text = (
        f"{finding} Each donor has another sum and multiplier. The hybrid answer is the donor's sum times "
        f"the recipient's multiplier. The figure shows {subset.replace('_', ' ')} pairs."
    )
    tables = {"interventions": table, "conflict_pairs": pairs}
    section = Section("Channel conflict", text, {"conflict": figures.outcome_bars(shown)}, tables)
    summary = {"jointly_correct_pairs": feedback["total"], "feedback_donor_rate": feedback["rate"]}
    return Report("channel conflict", finding, summary, [section], headline)
