"""`rlt.patch`: the engine's patching, on pairs in which a task isolates one thing that the model must do."""

from rlt.checkpoint import Checkpoint
from rlt.mechanism.programs.pairs import minimal_pairs
from rlt.mechanism.programs.subject import held_by, identity_of, lengths_for, open_subject, task_in_words
from rlt.mechanism.settings import Options
from rlt.mechanism.suite import run_suite
from rlt.options import PatchSettings
from rlt.runs.results import Results

MOST_ROWS = 256
CACHE_ENTRIES = 2**17  # for a batch; the state after every token is kept, so they grow with the square of the length


def patch(settings: PatchSettings, own: Checkpoint | None = None) -> Results:
    subject = open_subject(settings, own)
    (length,) = lengths_for(subject, [settings.length] if settings.length else None, [subject.task.usual_length])
    pairs = minimal_pairs(subject.task, settings.pairs, settings.seed, length)
    rows = min(MOST_ROWS, max(1, CACHE_ENTRIES // subject.task.size(length) ** 2))
    options = Options(experiment="patch", pairs=settings.pairs, batch_size=rows, gate=settings.gate)
    models, held = {subject.name: subject.looped()}, held_by(subject, settings)
    hashes, about = identity_of(subject), [task_in_words(subject)]
    return run_suite("rlt.patch", settings, options, models, pairs, hashes=hashes, held=held, about=about)
