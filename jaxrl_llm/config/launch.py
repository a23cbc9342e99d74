"""Starting or resuming a run: everything between the call of `jr.train` and the training loop."""

import contextlib
import dataclasses
from collections.abc import Mapping

import jax

from jaxrl_llm.config.build_job import build_job, describe_models
from jaxrl_llm.config.code_digests import code_digests
from jaxrl_llm.config.data_config import is_mix
from jaxrl_llm.config.format_1 import accept_rows_of_format_1, as_recorded
from jaxrl_llm.config.names import Description
from jaxrl_llm.config.resume import (
    RunStart,
    check_finished_code,
    check_hosts,
    check_models_and_held_out,
    check_resume,
    check_shared,
    record,
)
from jaxrl_llm.config.schema import Config, parse
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.files import MODEL_FILES
from jaxrl_llm.redaction import hidden_keys, hidden_notice, redacted, remember
from jaxrl_llm.runs import commits, folder, model_pinning
from jaxrl_llm.runs.run import Run
from jaxrl_llm.runtime import hosts, process_settings
from jaxrl_llm.runtime.host_link import listen_for_transfers
from jaxrl_llm.storage import Location, locate, publish
from jaxrl_llm.storage.compilation_cache import kept_programs, kept_with_run
from jaxrl_llm.training.job import Job


def parse_and_connect(keys: Mapping[str, object]) -> Config:
    """Parse the keys, and connect to the other hosts if `distributed` is set. Nothing else looks for other hosts."""
    process_settings.configure()
    remember(keys)
    config = parse(keys)
    if hidden := hidden_keys(keys):
        raise ConfigError(f"{hidden[0]} has a placeholder, since a run records no secret. Set it to the real value.")
    if config.distributed:
        config.distributed.join()
    elif jax.distributed.is_initialized():
        hosts.compile_alike()
    elif jax.process_count() > 1:
        raise ConfigError(f"These devices span {jax.process_count()} hosts. Set distributed=true on each of them.")
    if config.rollout.devices and jax.distributed.is_initialized():
        listen_for_transfers(config.distributed.coordinator if config.distributed else None)
    return config


@kept_programs()
def launch(stated: Config, keys: Mapping[str, object]) -> Run:
    """Build the job, check it against any run that the output folder holds, and train. `stated` is `keys`, parsed."""
    # A run that is already in the folder keeps its defaults, its schedule and its models' commits.
    output = locate(stated.output) if stated.output else None
    stored = hosts.agreed(lambda: folder.saved_config(output) if output and folder.is_used(output) else None)
    config, saved = hosts.agreed(lambda: as_recorded(stated, keys, stored))
    outset = RunStart.of(config, saved)
    resumes = hosts.agreed(lambda: bool(output and folder.saved_steps(output)))
    origins = model_pinning.ModelPins(saved["record"].get("models", {}) if saved and resumes else None, config.model)

    with model_pinning.noting(origins):
        job, description = hosts.agreed(lambda: build_job(config, outset))
    config = dataclasses.replace(config, steps=job.task.settings.steps)  # With `epochs`, the data decides this.
    outset = outset.spanning(config)
    code = code_digests(keys) if output else {}

    # The loop imports Orbax, which takes seconds. An error in the config should not wait for that.
    from jaxrl_llm.training.loop import run_job

    if output is not None or jax.process_count() > 1:
        mixes = [name for name, source in config.data.eval_sources().items() if is_mix(source)]
        recorded = record(outset, job, origins.record(), code, mixes)
        description = redacted(describe_models(config, job) | description | {"record": recorded})
        check_hosts(description)
    if output is None:
        return run_job(job, None, code)
    if notice := hidden_notice(description):
        hosts.warn("%s", notice)

    def prepare_folder() -> None:
        held.enter_context(folder.claim(output))
        commits.check_drafts(output)
        if saved:
            if outset.format == 1:
                accept_rows_of_format_1(config, job, saved["record"], description["record"])
            check_resume(output, saved, description)
            check_models_and_held_out(output, saved, description, job)
            check_finished_code(output, config.steps, code)
        _write_first_files(output, description, job)

    with contextlib.ExitStack() as held:
        hosts.lead(prepare_folder)
        check_shared(output, outset)
        held.enter_context(kept_with_run(output))
        return run_job(job, output, code)


def _write_first_files(output: Location, description: Description, job: Job) -> None:
    """Write config.yaml, and the tokenizer too if the run has no checkpoint yet."""
    folder.write_config(output, description)
    if not folder.saved_steps(output):
        files = job.task.model.files.with_stops(stop for stop in job.task.inference.stop if isinstance(stop, str))
        publish(output / "tokenizer", [files.save], MODEL_FILES)
