"""From a command line to a job. Paths and names bypass Hydra, whose grammar rejects or alters many of them."""

import argparse
import gc
import os
import re
import secrets
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from snn_torch.cli import CONFIG_DIR
from snn_torch.cli.messages import USER_ERRORS, describe_error, redirect_warnings
from snn_torch.cli.outputs import back_up_files

_LITERAL_OPTIONS = (
    *("model", "output", "mask", "resume", "terms", "legend"),
    *("columns", "categorical", "label", "separator", "bands", "series"),
)
_FLAGS = ("-h", "--help", "--hydra-help", "--version", "-m", "--multirun", "-r", "--run", "--resolve")
_CONFIG_FLAGS = ("-cd", "--config-dir", "-cn", "--config-name", "-cp", "--config-path")
_FLAGS_WITH_VALUE = ("-c", "--cfg", "-p", "--package", "-i", "--info", *_CONFIG_FLAGS)

Config = dict[str, Any]


class Job(NamedTuple):
    config: Config
    input_paths: list[Path]
    output_directory: Path
    overridden_options: set[str]  # the top-level options that the command line sets
    command: str  # repeats this job alone, even if it is part of a sweep


class _Arguments(NamedTuple):
    input_paths: list[Path]
    literals: dict[str, str]
    hydra_arguments: list[str]


def get_flag(config: Config, name: str) -> bool:
    if not isinstance(config[name], bool):
        raise ValueError(f"{name} must be true or false; got {config[name]!r}")
    return config[name]


def launch_command(config_name: str, run_job: Callable[[Job], None]) -> None:
    """Run the job that `sys.argv` describes, or each job of a sweep."""
    original_argv = sys.argv
    with _exit_on_error():
        arguments = _split_arguments(original_argv[1:])
    default_output = f"outputs/{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"
    OmegaConf.register_new_resolver(
        "output_directory", lambda output: arguments.literals.get("output", output or default_output), replace=True
    )

    @_exit_on_error()  # inside Hydra too, which would otherwise print another line
    def run_composed_config(composed: DictConfig) -> None:
        job = _create_job(f"snn-{config_name}", composed, arguments)
        with redirect_warnings():
            run_job(job)

    gc.freeze()  # otherwise the garbage collector traverses torch repeatedly for a long table, and at exit
    sys.argv = [original_argv[0], *arguments.hydra_arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises instead of printing a traceback
    try:
        with _exit_on_error():
            summary_path = Path(arguments.literals.get("output", default_output), "multirun.yaml")
            if {"-m", "--multirun"} & set(arguments.hydra_arguments) and summary_path.exists():
                back_up_files([summary_path])  # Hydra would overwrite it
            # Hydra 1.3 gives argparse a help text that is not a string, which Python 3.14 alone rejects.
            with patch.object(argparse.ArgumentParser, "_check_help", create=True):
                hydra.main(str(CONFIG_DIR), config_name, version_base="1.3")(run_composed_config)()
    finally:
        sys.argv = original_argv


def _split_arguments(argv: Sequence[str]) -> _Arguments:
    arguments = _Arguments([], {}, [])
    for previous, argument in pairwise(["", *argv]):
        key, equals, value = argument.partition("=")
        if previous in _FLAGS_WITH_VALUE:
            arguments.hydra_arguments.append(argument)
        elif os.path.lexists(argument):
            arguments.input_paths.append(Path(argument))
        elif equals and key in _LITERAL_OPTIONS:
            if not value:
                raise ValueError(f"{key}= needs a value")
            arguments.literals[key] = value
        elif argument.startswith(("-", "~")) and key not in (*_FLAGS, *_FLAGS_WITH_VALUE):
            raise ValueError(f"{argument} is not an option: write options as NAME=VALUE; see --help")
        elif argument.startswith("-") or (equals and not key.startswith(("/", "./", "../"))):
            arguments.hydra_arguments.append(argument)
        else:
            raise ValueError(f"{argument}: no such file or directory")
    return arguments


def _create_job(program: str, composed: DictConfig, arguments: _Arguments) -> Job:
    config, state = cast(Config, OmegaConf.to_object(composed)), HydraConfig.get()
    if unknown := arguments.literals.keys() - config.keys():
        raise ValueError(f"there is no option {min(unknown)}; see --help")
    overridden = {override.lstrip("+").partition("=")[0].partition(".")[0] for override in state.overrides.task}
    output_directory = Path(state.sweep.dir, state.sweep.subdir if state.mode == RunMode.MULTIRUN else "")
    literals = arguments.literals | {"output": str(output_directory)}
    argv = [program, *map(str, arguments.input_paths), *state.overrides.task]
    argv += [f"{key}={value}" for key, value in literals.items()]
    for previous, argument in pairwise(["", *arguments.hydra_arguments]):
        if previous in _CONFIG_FLAGS or argument.partition("=")[0] in _CONFIG_FLAGS:
            argv.append(argument)
    command = subprocess.list2cmdline(argv) if os.name == "nt" else shlex.join(argv)
    return Job(config | literals, arguments.input_paths, output_directory, overridden | {*arguments.literals}, command)


@contextmanager
def _exit_on_error() -> Iterator[None]:
    """Exit with one line and no traceback."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        sys.exit(f"error: {_describe_hydra_error(error)}")
    except USER_ERRORS as error:
        sys.exit(f"error: {describe_error(error)}")
    except KeyboardInterrupt:
        sys.exit(130)


def _describe_hydra_error(error: Exception) -> str:
    text = " ".join(re.split(r"Config search path|See http|full_key:", str(error))[0].split())
    if match := re.match(r"Could not override '(.*?)'", text):
        return f"there is no option {match[1]}; see --help"
    if match := re.match(r"Error parsing override '(.*?)' ", text):
        return f"{match[1]} is neither an existing path nor a readable NAME=VALUE"
    return text or repr(error)
