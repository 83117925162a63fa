"""`python -m huginn_eval`: refuse what cannot work, load the models, and give them to the engine's experiments."""

from huginn_eval.loading.subject import candidates
from huginn_eval.prompts.choice import choose_pairs
from huginn_eval.settings import EvalSettings
from rlt.engine.cases import encode
from rlt.mechanism import described
from rlt.mechanism.suite import lacks_channel, run_suite
from rlt.runs import live
from rlt.runs.provenance import describe_device, digest
from rlt.runs.results import Results
from rlt.tasks.register import Register

# What `all` runs: the published study's experiments on a looped model, on its control, and on a loop that has
# no injection to set against its state.
STUDY = ("depth", "injection", "state", "lens", "patch")
CONTROL_STUDY = STUDY[1:]
WITHOUT_INJECTION = ("swap", "depth", "lens", "patch")


def evaluate(settings: EvalSettings) -> Results:
    describe_device(settings.device)
    found = candidates(settings)
    first = found[0]
    if reason := lacks_channel(first.channels, settings.experiment):
        raise ValueError(f"experiment={settings.experiment} does not apply to {first.name}: {reason}")
    pairs = choose_pairs(settings, first.source)
    for one in found:  # a word that a model lacks, or a prompt that is too long, is refused before any download
        for pair in pairs:
            encode(pair, one.prompter, settings.seed, one.max_tokens)
    models = {one.name: one.load() for one in found}
    hashes = {"configs": digest([one.source.read_json("config.json") for one in found])}
    held = [[type(model), *live.classes_in(model.module)] for model in models.values()]
    looped_study = WITHOUT_INJECTION if lacks_channel(first.channels, "injection") else STUDY
    study = CONTROL_STUDY if first.is_decoder else looped_study
    on_programs = bool(pairs) and all(pair.kind == Register.name for pair in pairs)
    about = [described.task(Register.name, Register)] if on_programs else []
    return run_suite("huginn_eval", settings, settings, models, pairs, study, hashes, held, about)
