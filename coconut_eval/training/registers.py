"""Coconut in the matched comparison: trained on register programs, then asked whether state or input wins.

A program of 8 operations has a text step for every 2, and each is replaced by two latents. Loop step k, from 0,
feeds back slot k + 1. The arm `state` makes that one vector the donor's. The arm `input` keeps it, and the latents'
own cache, and reads the donor's program from that step on, also for the answer.

As for the RLT, a donor differs only in the operations that the slot's text step has covered. Its answer is then
what its register gives under the recipient's remaining operations.
"""

from dataclasses import dataclass
from functools import partial

import torch

from coconut_eval.data.pairs import ProblemPair
from coconut_eval.data.problems import Problem
from coconut_eval.latent.model import Coconut
from coconut_eval.looped import LoopedCoconut
from coconut_eval.settings import Architecture, MatchedSettings
from coconut_eval.study.interchange import Outcome, PairRuns, check_reproduces
from coconut_eval.training.curriculum import Curriculum, StagedData, require_room_to_teach
from coconut_eval.training.learner import StagedLearner, teach
from coconut_eval.training.run import history_section, untrained
from rlt.causal.outcomes import intervention_table
from rlt.causal.rates import in_words, rate
from rlt.engine.arms import Site, Write
from rlt.engine.rollouts import Rollout, run_arm
from rlt.mechanism.bench import CLAIMS, OUTCOMES, Trials, control
from rlt.mechanism.programs.pairs import Pairs, held_out_pairs
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, select
from rlt.runs.run import Run, execute
from rlt.runs.trials import Trial
from rlt.tasks import Programs, Register
from rlt.tasks.splits import SPLIT_BY_HASH, split_of

TASK = Register()
LENGTH, OPERATIONS_PER_STEP = 8, 2
TEXT_STEPS = LENGTH // OPERATIONS_PER_STEP
LATENTS_PER_STEP = 2  # as many as a text step has tokens, so that a new stage moves no later position
LATENTS = LATENTS_PER_STEP * TEXT_STEPS
SIZE = Architecture(width=72, layers=2, heads=4, positions=32)
# The initial size of tokens, positions and slots alike. At GPT-2's scales a slot would be 20 times the size of its
# position's embedding, which is what says which operations come next.
INPUT_SCALE = 0.3
FIRST_STAGE_SHARE = 0.28  # of the steps; the other stages share the rest equally
REVIEW_SHARE = 0.4
ANSWER_TOKENS = 3
ARMS = {"state": "feedback", "input": "question"}  # the channel that each takes from the donor
SUPERVISION = (
    f"The first stage is taught the register after every {OPERATIONS_PER_STEP} operations as text; each later stage "
    f"replaces one more of those values by {LATENTS_PER_STEP} latents, and the last is taught the answer alone."
)


@dataclass(frozen=True)
class Training(Trial):
    kind = "training"
    parameters: int
    examples: int


@dataclass(frozen=True)
class Answered(Trial):
    kind = "answer"
    pair: int | str
    correct: bool


@dataclass(frozen=True)
class Swap(Trial):
    kind = "intervention"
    differs: int  # the operations, from the first, in which the donor may differ
    step: int
    remaining: int
    arm: str
    outcome: Outcome


def compare(settings: MatchedSettings) -> Results:
    seed = settings.seed
    later = int(settings.steps * (1 - FIRST_STAGE_SHARE) / TEXT_STEPS)
    stage_steps = (settings.steps - TEXT_STEPS * later, *[later] * TEXT_STEPS)
    curriculum = Curriculum(stage_steps, LATENTS_PER_STEP, review_share=REVIEW_SHARE)
    prefixes = range(OPERATIONS_PER_STEP, LENGTH + 1, OPERATIONS_PER_STEP)
    pairs = {prefix: held_out_pairs(TASK, settings.pairs, LENGTH, prefix, seed) for prefix in prefixes}
    first, held_out = _untrained(seed), as_problems(draw_split("validation", 256, seed))
    require_room_to_teach(first, held_out, curriculum, settings.recipe, settings.device)

    def measure(run: Run) -> Trials:
        learner = StagedLearner(first, settings.recipe, curriculum, seed, TASK.name)
        data = StagedData(first.vocabulary, curriculum, partial(_draw, seed), held_out, settings.batch_size)
        model = teach(learner, data, run, settings)
        return [Training(model.network.num_parameters(), learner.examples), *learner.history, *disagree(model, pairs)]

    hashes = {"data": digest([[one.recipient.tolist(), one.donor.tolist()] for one in pairs.values()])}
    return execute(
        "coconut_eval.matched", settings, measure, analyse, label="coconut-matched", hashes=hashes, held=first.code()
    )


def as_problems(programs: Programs) -> list[Problem]:
    """A step is `value;`, so a new slot lands where the value stood, and `<|end-latent|>` where the mark did."""
    words = [_word(symbol) for symbol in TASK.symbols]
    values = TASK.solve(programs)[:, OPERATIONS_PER_STEP - 1 :: OPERATIONS_PER_STEP]
    return [
        Problem(
            " ".join(words[symbol] for symbol in program),
            tuple(f"{value};" for value in steps),
            str(steps[-1]),
        )
        for program, steps in zip(programs.tolist(), values.tolist(), strict=True)
    ]


def draw_split(split: str, count: int, seed: int, *address: int | str) -> Programs:
    """Programs whose hash puts them in `split`."""
    ample = (2 * count + 64) * len(SPLIT_BY_HASH) // SPLIT_BY_HASH.count(split)
    programs = TASK.draw(ample, LENGTH, seed, split, *address)
    return programs[split_of(programs, SPLIT_BY_HASH) == split][:count]


@torch.no_grad()
def disagree(model: Coconut, by_prefix: dict[int, Pairs]) -> Trials:
    looped = LoopedCoconut(model, ANSWER_TOKENS)
    trials: list[Trial | Row] = []
    for prefix, programs in by_prefix.items():
        sides = as_problems(programs.recipient), as_problems(programs.donor)
        pairs = [ProblemPair(number, own, other) for number, (own, other) in enumerate(zip(*sides, strict=True))]
        inputs = (torch.tensor(model.prompts(side, ANSWER_TOKENS), device=looped.device) for side in sides)
        runs = PairRuns(pairs, *(Rollout(looped, one) for one in inputs))
        first = (prefix // OPERATIONS_PER_STEP - 1) * LATENTS_PER_STEP
        if first == 0:
            trials += [Answered(solved.id.pair, solved.recipient_correct) for solved in runs.solved]
            for name, (source, claim) in CLAIMS.items():
                changed = run_arm(runs.recipient, control(looped, name, 0), donor=runs.donor)
                trials.append(check_reproduces(f"{name} {claim}", changed, changed.sources[source]))
        for step in range(first, first + LATENTS_PER_STEP):
            for arm, channel in ARMS.items():
                changed = run_arm(runs.recipient, [Write(Site(channel, step))], donor=runs.donor)
                trials += [Swap(prefix, step, model.latents - step, arm, one) for one in runs.outcomes(changed)]
    return trials


def analyse(trials: list[Row]) -> Report:
    (about,) = select(trials, kind="training")
    answers = select(trials, kind="answer")
    accuracy = rate(sum(row["correct"] for row in answers), len(answers))
    swaps = select(trials, kind="intervention")
    by = [key for key in ("arm", "differs", "step", "remaining") if key in swaps[0]]  # format 1 may lack `differs`
    table = intervention_table(swaps, by, OUTCOMES)
    summary = {"parameters": about["parameters"], "examples": about["examples"], "accuracy": accuracy["rate"]}
    summary |= {"supervision": SUPERVISION, "loop_steps": LATENTS}
    finding = (
        f"A Coconut of {about['parameters']:,} parameters solves {in_words(accuracy)} register programs of "
        f"length {LENGTH}."
    )
    donor = select(table, subset="all", outcome="donor")
    text = (
        "In the arm state, the feedback vector is the donor's at one step. In the arm input, the donor's program is "
        "read from that step on. The latents' own cache stays the recipient's in both. The figure shows all pairs."
    )
    figure = figures.lines(
        donor, "step", series="arm", xlabel="steps run before the swap", ylabel="pairs that give the donor's answer"
    )
    sections = [
        Section("State against input", text, {"matched": figure}, {"interventions": table, "accuracy": [accuracy]}),
        history_section(select(trials, kind="history")),
    ]
    return Report("Coconut on register programs", finding, summary, sections, donor)


@torch.no_grad()
def _untrained(seed: int) -> Coconut:
    model = untrained([*map(_word, TASK.symbols), *TASK.answers, ";"], SIZE, LATENTS, seed)
    gpt = model.network.transformer
    for embedding in (gpt.wte, gpt.wpe):
        embedding.weight.mul_(INPUT_SCALE / embedding.weight.std())
    gpt.ln_f.weight.fill_(INPUT_SCALE)
    return model


def _word(symbol: str) -> str:
    """The tokenizer would split a sign from its digit."""
    return symbol.replace("+", "add")


def _draw(seed: int, size: int, step: int) -> list[Problem]:
    return as_problems(draw_split("train", size, seed, step))
