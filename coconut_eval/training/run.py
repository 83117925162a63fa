"""A training run: a small Coconut from scratch on stories, or a language model fine-tuned on a file."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from coconut_eval import stories
from coconut_eval.data import varied_stories
from coconut_eval.data.problems import Problem, distinct, read_problems
from coconut_eval.families.gpt2 import new_network
from coconut_eval.latent.model import Coconut, blind_caveat
from coconut_eval.latent.tokens import word_vocabulary
from coconut_eval.loading import bases
from coconut_eval.settings import Architecture, TrainSettings
from coconut_eval.training.curriculum import Curriculum, Draw, StagedData, require_room_to_teach
from coconut_eval.training.learner import StagedLearner, teach
from rlt.causal.rates import in_words, rate
from rlt.cli import compose
from rlt.engine.answers import same_answer
from rlt.reporting.columns import HISTORY
from rlt.runs import figures
from rlt.runs.files import Row
from rlt.runs.memory import require_room_to_train
from rlt.runs.provenance import digest
from rlt.runs.results import Report, Results, Section, percent, select, without_kind
from rlt.runs.run import Run, execute
from rlt.seeding import derive, generator, seeded_torch

VALIDATION_PROBLEMS = 256
ANSWER_TOKENS = 8
BLOCK_MATRICES = 12  # the parameters of a GPT-2 block, in squares of the width
INITIAL_SCALE = 0.05  # GPT-2's 0.02, scaled by the square root of a width about an eighth of its own


@dataclass(frozen=True)
class Plan:
    """A training that has passed every check, and has not begun."""

    learner: StagedLearner
    data: StagedData
    held_out: list[Problem]
    answer_tokens: int  # enough for any of their answers
    hashes: dict[str, str]


def lightning(*overrides: str) -> tuple[StagedLearner, StagedData]:
    """The two modules that `python -m coconut_eval.train` would fit with these overrides, for a Trainer of your own."""
    settings = compose("coconut_train", TrainSettings, *overrides)
    settings.require_no_trainer()
    plan = prepare(settings)
    return plan.learner, plan.data


def prepare(settings: TrainSettings) -> Plan:
    curriculum = Curriculum(settings.stage_steps, settings.latents_per_step, settings.blind)
    draw: Draw
    if settings.data:
        problems, held_out = _split(settings.data, settings.validation, settings.seed)
        draw = partial(_draw_rows, problems, settings.seed)
    else:
        draw = partial(_draw_stories, settings.varied_steps, settings.seed)
        problems, held_out = [], _validation_stories(settings.varied_steps, settings.seed)
    hashes = {"data": digest([(one.question, one.steps, one.answer) for one in (*problems, *held_out)])}
    if settings.base:
        model = Coconut(*bases.load_base(settings.base), settings.latents)
        hashes |= {"base": model.fingerprint(), "architecture": digest(model.architecture())}
    else:
        parameters = BLOCK_MATRICES * settings.model.layers * settings.model.width**2
        require_room_to_train(parameters, 0, settings.processes, settings.device)  # before they are drawn
        words = varied_stories.vocabulary() if settings.varied_steps else stories.vocabulary()
        model = untrained(words, settings.model, settings.latents, settings.seed)
    last_stage = len(settings.stage_steps) - 1
    longest = max(len(curriculum.continuation(model.vocabulary, problem, last_stage)) for problem in held_out)
    answer_tokens = max(ANSWER_TOKENS, longest - 1)  # `<|end-latent|>` is given, and not written
    model.prompts(held_out, answer_tokens)
    curriculum.require_fit(model, [*problems, *held_out])
    require_room_to_teach(model, [*problems, *held_out], curriculum, settings.recipe, settings.device)
    task = "file" if settings.data else "stories"
    learner = StagedLearner(model, settings.recipe, curriculum, settings.seed, task)
    data = StagedData(model.vocabulary, curriculum, draw, held_out, settings.batch_size)
    return Plan(learner, data, held_out, answer_tokens, hashes)


def train(settings: TrainSettings) -> Results:
    """Train, or resume. The run's folder then loads as a checkpoint."""
    plan = prepare(settings)
    learner, held_out = plan.learner, plan.held_out

    def measure(run: Run) -> list[Row]:
        trained = teach(learner, plan.data, run, settings)
        solutions = trained.solve([problem.question for problem in held_out], plan.answer_tokens)
        answers = [
            {"kind": "validation", "question": problem.question, "answer": solution.answer}
            | {"correct": same_answer(solution.answer, problem.answer)}
            for problem, solution in zip(held_out, solutions, strict=True)
        ]
        about = {
            "parameters": trained.network.num_parameters(),
            "latents": trained.latents,
            "gate": settings.gate,
        }
        return [{"kind": "training", "blind_share": trained.blind_share} | about, *learner.history, *answers]

    return execute(
        "coconut_eval.train",
        settings,
        measure,
        analyse,
        label=f"coconut-{learner.task}",
        hashes=plan.hashes,
        held=learner.coconut.code(),
        root="checkpoints/local",
    )


def untrained(words: Sequence[str], size: Architecture, latents: int, seed: int) -> Coconut:
    """A new Coconut with one token for each of `words`."""
    vocabulary = word_vocabulary(words)
    shape = (vocabulary.tokenizer.get_vocab_size(), size.positions, size.width, size.layers)
    with seeded_torch(seed, "coconut"):
        return Coconut(new_network(*shape, n_head=size.heads, initializer_range=INITIAL_SCALE), vocabulary, latents)


def analyse(trials: list[Row]) -> Report:
    (about,) = select(trials, kind="training")
    answers, history = select(trials, kind="validation"), select(trials, kind="history")
    accuracy = rate(sum(row["correct"] for row in answers), len(answers))
    summary = {
        "steps": history[-1]["step"],
        "parameters": about["parameters"],
        "latents": about["latents"],
        "validation_accuracy": accuracy["rate"],
        "passed_gate": accuracy["rate"] >= about["gate"],
    }
    finding = (
        f"After {summary['steps']} steps, with {about['latents']} latents and no text steps, the model "
        f"solves {in_words(accuracy)} validation problems, which "
        f"{'passes' if summary['passed_gate'] else 'misses'} the required accuracy of {percent(about['gate'])}."
    )
    finding += blind_caveat(about["blind_share"])
    text = "The final weights write their likeliest answer. Numbers are compared by value, and other answers as text."
    sections = [Section("Validation", text, tables={"validation": [accuracy]}), history_section(history)]
    return Report("Did the Coconut learn to solve its problems in slots?", finding, summary, sections)


def history_section(history: list[Row]) -> Section:
    rows = without_kind(history, "history")
    named = [row | {"stage": f"stage {row['stage']}", "rate": row["validation_exact"]} for row in rows]
    drawn = {
        "loss": figures.lines(named, "step", "loss", "stage", xlabel="training steps", log="y"),
        "validation": figures.lines(
            named, "step", "rate", "stage", xlabel="training steps", ylabel="validation problems written exactly"
        ),
    }
    text = "Each stage replaces one more text step by latents, and restarts the optimizer."
    return Section("The curriculum", text, drawn, {"history": rows}, terms=HISTORY)


def _split(data: str, validation: str | None, seed: int) -> tuple[list[Problem], list[Problem]]:
    """Training and validation problems. A question that is validated on is never trained on."""
    problems = read_problems(data)
    if validation:
        held_out = read_problems(validation)
    else:
        size = max(1, min(VALIDATION_PROBLEMS, len(problems) // 10))
        held_out = [problems[row] for row in generator(seed, "held out").permutation(len(problems))[:size]]
    questions = {problem.question for problem in held_out}
    problems = [problem for problem in problems if problem.question not in questions]
    if not problems:
        raise ValueError(f"{data} has no problem left to train on once the validation questions are taken out.")
    return problems, distinct(held_out)


def _validation_stories(varied_steps: tuple[int, ...], seed: int) -> list[Problem]:
    lengths = sorted(set(varied_steps or (2, 3)))
    told = (stories.stories("validation", VALIDATION_PROBLEMS // len(lengths), seed, steps) for steps in lengths)
    problems = [story.problem for part in told for story in part]
    return [varied_stories.spaced(problem) for problem in problems] if varied_steps else problems


def _draw_stories(varied_steps: tuple[int, ...], seed: int, size: int, step: int) -> list[Problem]:
    rng = random.Random(derive(seed, "train", step))
    if varied_steps:
        return [varied_stories.training_problem(rng, varied_steps) for _ in range(size)]
    return [stories.training_story(rng).problem for _ in range(size)]


def _draw_rows(problems: list[Problem], seed: int, size: int, step: int) -> list[Problem]:
    places = (divmod(place, len(problems)) for place in range(step * size, (step + 1) * size))
    return [problems[_order(len(problems), seed, epoch)[place]] for epoch, place in places]


@lru_cache(maxsize=2)
def _order(rows: int, seed: int, epoch: int) -> np.ndarray:
    return generator(seed, "epoch", epoch).permutation(rows)
