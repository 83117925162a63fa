"""Does the model solve the problems, and does it need what its latents hold?

Beside the full loop: the loop cut short, down to no latents, and the slots replaced by their mean over other
problems or by noise of the same length. Zeros would be further from anything that the model has seen.
"""

from dataclasses import dataclass

from coconut_eval.study.interchange import replayed, slots_of
from coconut_eval.study.materials import Materials
from rlt.causal.controls import matched_noise
from rlt.causal.rates import in_words, rate_table
from rlt.engine.answers import same_answer
from rlt.mechanism.bench import Trials
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.results import Report, Section, group, percent, select
from rlt.runs.run import Run
from rlt.runs.trials import Trial
from rlt.seeding import generator

MEAN_PROBLEMS = 128


@dataclass(frozen=True)
class Asked(Trial):
    kind = "problem"
    problem: int
    origin: str
    question: str
    expected: str


@dataclass(frozen=True)
class Answered(Trial):
    kind = "answer"
    problem: int
    steps: int
    slots: str  # own, mean or noise
    latents: int
    answer: str
    finished: bool
    correct: bool


@dataclass(frozen=True)
class Repeats(Trial):
    kind = "repeats"
    rows: int


def measure(materials: Materials, run: Run) -> Trials:
    problems, seed, full = materials.problems, materials.settings.seed, materials.model.latents
    sample = generator(seed, "mean").permutation(len(problems))[:MEAN_PROBLEMS].tolist()
    total = materials.slots([problems[row] for row in sample]).sum(0) if full and len(sample) > 1 else None

    def batch(rows: list[int]) -> Trials:
        clean = materials.rollout([problems[row] for row in rows])
        arms = {("own", latents): clean.stopped(latents) for latents in range(full, -1, -1)}
        if total is not None:
            # A problem's own slots are left out of its mean, or they would leak in a short file.
            own = total.new_tensor([row in sample for row in rows])[:, None, None]
            arms["mean", full] = replayed(clean, (total - own * slots_of(clean)) / (len(sample) - own))
        if full:
            arms["noise", full] = replayed(clean, matched_noise(slots_of(clean), rows, seed))
        for row in rows:
            yield Asked(row, problems[row].origin, problems[row].question, problems[row].answer)
        for (slots, latents), arm in arms.items():
            for row, (answer, _, finished) in zip(rows, arm.finish(materials.looped.replies), strict=True):
                correct = same_answer(answer, problems[row].answer)
                yield Answered(row, len(problems[row].steps), slots, latents, answer, finished, correct)

    trials = sorted(materials.in_batches(run, "accuracy", problems, batch, copies=1), key=lambda row: row["problem"])
    return [*trials, Repeats(materials.repeats)] if materials.repeats else trials


def analyse(trials: list[Row]) -> Report:
    answers, by = select(trials, kind="answer"), ["slots", "latents"]
    table = [
        row | {"unfinished": sum(not trial["finished"] for trial in members)}
        for row, (_, members) in zip(rate_table(answers, by), group(answers, by), strict=True)
    ]
    full = table[0]
    clean = select(answers, slots="own", latents=full["latents"])
    controls = {
        "no latents": select(table[1:], slots="own", latents=0),
        "mean latents": select(table, slots="mean"),
        "noise latents": select(table, slots="noise"),
    }
    rates = {name: rows[0]["rate"] for name, rows in controls.items() if rows}
    finding = f"With {full['latents']} latents the model solves {in_words(full)} problems"
    finding += "".join(f"; with {name}, {percent(share)}" for name, share in rates.items()) + "."
    for repeats in select(trials, kind="repeats"):
        finding += f" {repeats['rows']} more rows repeat a question, which counts once."
    if full["unfinished"]:
        finding += (
            f" {full['unfinished']} of its answers were cut off by max_new_tokens, and were scored as they stood."
        )

    each = [
        {key: problem[key] for key in ("problem", "origin", "question", "expected")}
        | {key: trial[key] for key in ("answer", "correct")}
        for problem, trial in zip(select(trials, kind="problem"), clean, strict=True)
    ]
    by_steps = sorted(rate_table(answers, [*by, "steps"]), key=lambda row: row["steps"])
    text = (
        "Numbers compare by value, and other answers as text. With fewer latents the loop is closed early. The mean "
        f"is each slot's over up to {MEAN_PROBLEMS} other problems of this run; noise keeps each slot's length."
    )
    named = [row | {"slots": f"{row['slots']} slots"} for row in table]
    figure = figures.lines(
        named, "latents", series="slots", xlabel="slots computed before the answer", ylabel="accuracy"
    )
    tables = {"accuracy": table, "accuracy_by_steps": by_steps, "answers": each}
    summary = {"accuracy": full["rate"]} | {f"accuracy_{name.replace(' ', '_')}": rates[name] for name in rates}
    answer = f"The model solves {percent(full['rate'])} of the problems"
    answer += f", and {percent(rates['no latents'])} if it must answer without slots." if "no latents" in rates else "."
    terms = {"steps": "The number of steps in the problem's own solution."}
    section = Section("Accuracy", f"{finding} {text}", {"accuracy": figure}, tables, answer, terms)
    return Report("Does the model need its slots?", f"{answer}\n{finding}", summary, [section], table)
