"""When does a Coconut use its slots, and when does it reread the question?

The model answers after its own question and all of a donor's slots. The donor differs in the operand of one step. If
the donor's answer comes out, that operand reached the answer through the slots. If the recipient's does, it was read
from the question after them.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from coconut_eval import stories
from coconut_eval.data.pairs import StoryPair, choose_pair
from coconut_eval.experiments.conflict import arm_run
from coconut_eval.stories import ADDENDS, CHANGES, MULTIPLIERS, Story
from coconut_eval.study.interchange import Outcome, check_reproduces, questions_of
from coconut_eval.study.materials import Materials
from rlt.causal.checks import worst_checks
from rlt.causal.outcomes import intervention_table
from rlt.causal.rates import in_words, rate_table
from rlt.mechanism.bench import Trials
from rlt.reporting.glossary import listed
from rlt.reporting.opening import worked_pair
from rlt.reporting.parts import Opening, TrialGroup
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, select
from rlt.runs.run import Run
from rlt.runs.trials import Trial

OUTCOMES = ("recipient", "donor", "other")
TERMS = {
    "steps": "The number of steps in the problem's own solution.",
    "changed": "The step whose operand differs in the donor. Step 1 is the sum, and step 2 the product.",
}
SWAP = "The model writes its answer after its own question and all of the donor's slots."


@dataclass(frozen=True)
class Answered(Trial):
    kind = "answer"
    steps: int
    correct: bool


@dataclass(frozen=True)
class Swap(Trial):
    kind = "swap"
    steps: int
    changed: int
    outcome: Outcome


def pair_for(number: int, story: Story, changed: int, seed: int) -> StoryPair:
    """The donor keeps the wording, and so whether a step adds or takes away."""
    if changed == 1:
        donors = [replace(story, a=a, b=b) for a, b in product(ADDENDS, ADDENDS)]
    elif changed == 2:
        donors = [replace(story, c=c) for c in MULTIPLIERS]
    elif changed == 3:
        donors = [replace(story, d=size if story.d > 0 else -size) for size in CHANGES]
    else:
        donors = [replace(story, e=size if story.e > 0 else -size) for size in CHANGES]
    usable = [donor for donor in donors if min(donor.values) > 0 and donor.values[-1] != story.values[-1]]
    found = choose_pair(number, story, usable, None, f"{seed} steps {changed}")
    assert found
    return found


def measure(materials: Materials, run: Run) -> Trials:
    settings, trials = materials.settings, []

    def batch(told: list[Story], steps: int, rows: list[int]) -> Trials:
        for changed in range(1, steps + 1):
            pairs = [pair_for(row, told[row], changed, settings.seed).problems for row in rows]
            runs = materials.pair_runs([replace(pair, name=f"{steps}-{changed}-{pair.name}") for pair in pairs])
            yield from runs.solved
            yield from (Swap(steps, changed, outcome) for outcome in runs.outcomes(arm_run(runs, ["feedback"])))
        yield from (Answered(steps, solved.recipient_correct) for solved in runs.solved)
        yield check_reproduces("replaying a run's own slots changes nothing", arm_run(runs, []), runs.recipient)

    for steps in sorted(set(settings.problem_steps)):
        told = stories.stories("test", settings.pairs, settings.seed, steps)
        problems = [story.problem for story in told]
        trials += materials.in_batches(run, f"steps-{steps}", problems, partial(batch, told, steps), copies=2)
    return worst_checks(trials)


def analyse(trials: list[Row]) -> Report:
    swaps = select(trials, kind="swap")
    table = intervention_table(swaps, ["steps", "changed"], OUTCOMES)
    accuracy = rate_table(select(trials, kind="answer"), ["steps"])
    correct = select(table, subset="jointly_correct")
    donor = select(correct, outcome="donor")
    answer = " ".join(_sentence(key["steps"], rows) for key, rows in group(correct, ["steps"]))
    solved = listed([f"{in_words(row)} problems of {row['steps']} steps" for row in accuracy])
    text = (
        f"A problem is (a + b) * c, followed by numbers that are added or taken away. {SWAP} The donor differs in the "
        "operand of one step. Its answer shows that this operand came through the slots, and the recipient's that it "
        "was reread from the question. A verdict needs most of the jointly correct pairs, by the 95% interval. The "
        "figure shows those pairs."
    )
    bars = [row | {"operand": f"step {row['changed']} of {row['steps']}"} for row in correct]
    texts = {row["pair"]: questions_of(row) for row in select(trials, kind="solved")}
    groups = [
        TrialGroup(f"step {key['changed']} of {key['steps']} differs", "every slot", "donor", rows, texts)
        for key, rows in group(swaps, ["steps", "changed"])
    ]
    tables = {"step_swaps": table, "accuracy_by_steps": accuracy}
    drawn = {"steps": figures.outcome_bars(bars, "operand")}
    section = Section("Slots against question, by step", text, drawn, tables, answer, TERMS, trials=groups)
    last = [row | {"arm": "feedback"} for row in groups[-1].trials]
    example = worked_pair(last, texts, SWAP, {"feedback": "Every slot is the donor's."}, "answer")
    summary = {f"donor_rate_step_{row['changed']}_of_{row['steps']}": row["rate"] for row in donor}
    title = "Which steps go through the slots, and which are reread from the question?"
    finding = f"{answer}\nThe model solves {solved}."
    return Report(title, finding, summary, [section], donor, Opening(example=example), TERMS)


def _sentence(steps: int, rows: list[Row]) -> str:
    verdicts = []
    for outcome, route in (("donor", "through the slots"), ("recipient", "from the question")):
        won = [f"step {row['changed']}" for row in select(rows, outcome=outcome) if row["total"] and row["low"] > 0.5]
        if won:
            verdicts.append(f"{route} for {listed(won)}")
    if not verdicts:
        return f"In problems of {steps} steps, no operand is shown to come by one route."
    return f"In problems of {steps} steps, the operand comes {', and '.join(verdicts)}."
