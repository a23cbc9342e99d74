"""Compiling the loop's own programs for devices that are not there."""

import re
from collections.abc import Callable
from typing import Any

import jax

from jaxrl_llm.compilation import Program
from jaxrl_llm.config.reward import count_rewards
from jaxrl_llm.errors import Error, summary
from jaxrl_llm.models.sharding import device_bytes
from jaxrl_llm.plan.estimates import pool_bytes
from jaxrl_llm.plan.workload import Workload
from jaxrl_llm.sampler.sizes import decoding_bytes
from jaxrl_llm.train.abstract import update_programs

_TOO_LARGE = r"RESOURCE_EXHAUSTED.*?(?:hbm|HBM).*?(?:Used |\()([\d.]+)([KMGT])"
_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Programs:
    """Gives the bytes per device that each phase adds to what is resident. `compiled` keeps the programs by name."""

    def __init__(self, work: Workload, starting: Callable[[str], None] = lambda name: None) -> None:
        self.work, self.starting = work, starting
        self.compiled: dict[str, Any] = {}

    def sampling(self) -> dict[str, int]:
        """With the whole pool, at the most slots."""
        work = self.work
        laying: dict[Any, int] = {}

        def run(function: Any, *arguments: Any) -> Any:
            program = Program(function.__name__.strip("_").replace("_", " "), function, arguments)
            if function not in laying:
                laying[function] = self._compile(program)
            return self.compiled[program.name].out_info

        needs = self._needs(work.sampler.programs(run), skipped="pool")
        held = decoding_bytes(work.sampler.network, work.decoder) + pool_bytes(work.sampler)
        held += work.method_extras()["sampling"]
        return {"prefill": max(held + needs["feed"], *laying.values()), "decode": held + needs["decode"]}

    def update(self) -> dict[str, int]:
        """On the longest rows."""
        work = self.work
        components = count_rewards(work.config, work.learner.method)
        programs = update_programs(work.learner, work.reference, work.view, components)
        needs = self._needs(programs, skipped="zeros")
        given = device_bytes(next(program for program in programs if program.name == "loss").arguments)
        gradient = device_bytes(work.decoder.abstract_params())
        return {"update": max(needs.values()) + gradient + given + work.method_extras()["update"]}

    def _needs(self, programs: list[Program], skipped: str) -> dict[str, int]:
        """Return the most that the programs of each name need. Of one function, only the first is compiled."""
        largest = {program.function: program for program in reversed(programs) if program.name != skipped}
        needs: dict[str, int] = {}
        for program in largest.values():
            needs[program.name] = max(needs.get(program.name, 0), self._compile(program))
        return needs

    def _compile(self, program: Program) -> int:
        """Return the bytes that a program needs beside its arguments."""
        name = program.name
        self.starting(name)
        try:
            self.compiled[name] = program.compile()
        except jax.errors.JaxRuntimeError as error:
            if not (used := re.search(_TOO_LARGE, str(error), re.DOTALL)):
                raise Error(f"The TPU compiler refused the {name} program ({summary(error)}).") from error
            raise TooLarge(name, int(float(used[1]) * _UNITS[used[2]])) from error
        sizes = self.compiled[name].memory_analysis()
        working = sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes
        return working + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


class TooLarge(Error):
    """One program alone outgrows the device."""

    def __init__(self, program: str, size: int) -> None:
        super().__init__(f"The {program} program alone needs {size / 2**30:.2f} GiB.")
        self.program, self.size = program, size
