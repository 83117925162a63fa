"""The one place that knows Hydra: overrides in, validated settings out, and plain error messages."""

import atexit
import gc
import pkgutil
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from rlt.paths import shipped
from rlt.runs.overrides import literal
from rlt.settings import RunSettings, Settings
from rlt.studies.own_file import read_study

S = TypeVar("S", bound=Settings)

NEW_OBJECTS = 10_000  # between searches for garbage. Trials and late imports make many objects, and little garbage


def main(name: str, schema: type[Settings], function: str) -> None:
    """Run `function` ("module:name", imported only when needed) on the settings of `configs/<name>.yaml`."""
    gc.set_threshold(NEW_OBJECTS)
    atexit.register(gc.freeze)  # or Python would search all of torch for garbage, as the process ends
    _register(name, schema)
    try:
        sys.argv[1:] = [_readable(word, sweeping=bool({"-m", "--multirun"} & {*sys.argv})) for word in sys.argv[1:]]
    except ValueError as error:
        sys.exit(f"error: {error}")

    def job(config: DictConfig) -> None:
        try:
            settings = _own_folder(_validate(schema, config))
            _imported(function)(settings).show()
        except (ValueError, OSError, MemoryError) as error:
            sys.exit(f"error: {_describe(error)}")
        except KeyboardInterrupt:
            print("\nInterrupted. Run the same command again to resume.", file=sys.stderr)
            sys.exit(130)

    hydra.main(_folder(name), name, version_base="1.3")(job)()


def _imported(function: str) -> Callable:
    """Imports make many objects that live for ever. Looking for garbage among them costs a short run a second."""
    gc.disable()
    try:
        return pkgutil.resolve_name(function)
    finally:
        gc.freeze()
        gc.enable()


def compose(name: str, schema: type[S], *overrides: str) -> S:
    """The settings that a command would get from these overrides."""
    _register(name, schema)
    outer = GlobalHydra.instance().hydra  # of a study, or of the user's own Hydra program
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(_folder(name), version_base="1.3"):
            return _validate(schema, hydra.compose(name, [_readable(word) for word in overrides]))
    except HydraException as error:
        raise ValueError(str(error)) from error
    finally:
        GlobalHydra.instance().hydra = outer


def _readable(word: str, sweeping: bool = False) -> str:
    """An override that Hydra can read. Its grammar lacks `~`, `é` and more, so plain text with those is quoted."""
    key, equals, value = word.partition("=")
    if key == "study" and (file := Path(value.strip("'\""))).suffix in (".yaml", ".yml"):
        return f"study={_stored_study(file.expanduser())}"
    if not equals or word.startswith("-") or _parses(word):
        return word
    is_structured = value.startswith(("[", "{", "'", '"')) or (sweeping and "," in value)
    if not is_structured and _parses(quoted := f"{key}={literal(value)}"):
        return quoted
    raise ValueError(
        f"{word} cannot be read. Text with special characters needs quotes inside the shell's, as in "
        f"{key}=\"'some text'\" or {key}=\"['one','two']\""
    )


def _stored_study(path: Path) -> str:
    """Hydra takes a group's options only from its own folders and its store, so a user's file goes into the store."""
    plan = read_study(path)
    ConfigStore.instance().store(f"file_{plan['name']}", plan, group="study")
    return f"file_{plan['name']}"


def _parses(word: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([word])
    except HydraException:
        return False
    return True


def _folder(name: str) -> str:
    """A command may have a folder of its own, where another's groups (`model`) cannot shadow its options."""
    root = shipped("configs")
    return str(root / name if (root / name / f"{name}.yaml").is_file() else root)


def _register(name: str, schema: type[Settings]) -> None:
    """Defaults are written once, in the schema; a config file names them as `<name>_defaults`."""
    defaults = schema.model_construct().model_dump(mode="json")
    ConfigStore.instance().store(f"{name}_defaults", defaults)
    ConfigStore.instance().store("command", OmegaConf.load(shipped("configs") / "common.yaml"))


def _validate(schema: type[S], config: DictConfig) -> S:
    try:
        return schema.model_validate(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise ValueError(f"{error.full_key}: {str(error).splitlines()[0]}; write \\${{ for a literal ${{") from error


def _own_folder(settings: S) -> S:
    """In a sweep, `out=` is the parent of one folder for each job."""
    job = HydraConfig.get()
    if job.mode != RunMode.MULTIRUN or not isinstance(settings, RunSettings) or settings.out is None:
        return settings
    folder = re.sub(r"[^\w.+-]+", "_", job.job.override_dirname) or "run"  # `=` would need quotes in checkpoint=
    return settings.model_copy(update={"out": str(Path(settings.out) / folder)})


def _describe(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)

    def problem(detail: Any) -> str:
        key, message = ".".join(map(str, detail["loc"])), detail["msg"].removeprefix("Value error, ")
        if detail["type"] == "extra_forbidden":
            return f"there is no option {key}; --help lists the options"
        if not key or isinstance(detail["input"], dict):
            return f"{key}: {message}" if key else message
        return f"{key}={detail['input']!r:.80}: {message}"

    return "; ".join(map(problem, error.errors()))
