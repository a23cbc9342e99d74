"""A config's largest step: every prompt as long as the longest, and every response at its limit."""

import dataclasses
import functools
import itertools
from typing import Any

from jaxrl_llm.config.build_job import (
    build_optimizers,
    build_updates,
    checked_group_size,
    demand,
    minibatch_shape,
    sampled_responses,
    sampler_reserve,
)
from jaxrl_llm.config.build_task import build_task, chosen_layout, open_policy
from jaxrl_llm.config.device_config import check_rollout, corrected
from jaxrl_llm.config.episode_config import in_episodes, with_episodes
from jaxrl_llm.config.method_config import build_method, update_counts
from jaxrl_llm.config.model_config import open_critic, open_reference
from jaxrl_llm.config.resume import Outset
from jaxrl_llm.config.reward_config import reward_model_bytes
from jaxrl_llm.config.schema import Config
from jaxrl_llm.data.row_formats import FORMS
from jaxrl_llm.errors import ConfigError
from jaxrl_llm.models.bin_packing import arrange
from jaxrl_llm.models.costs import remat
from jaxrl_llm.models.model import Model
from jaxrl_llm.models.network import Network
from jaxrl_llm.models.sharding import device_bytes, row_shards
from jaxrl_llm.models.transfers import host_bytes
from jaxrl_llm.plan.hardware import Hardware
from jaxrl_llm.rollouts.batch import room_for
from jaxrl_llm.sampler.generate import Sampler
from jaxrl_llm.sampler.sizes import Demand, decoding_bytes, decoding_mesh
from jaxrl_llm.training.learner import Learner, extra_gradients
from jaxrl_llm.training.lengths import expected_lengths, uniform_lengths
from jaxrl_llm.training.reference import abstract_snapshot


@dataclasses.dataclass(frozen=True)
class Workload:
    config: Config
    hardware: Hardware
    learner: Learner
    sampler: Sampler  # of training, with abstract weights
    evaluating: Sampler | None  # if there are held-out rows to answer
    reference: Model | None  # with abstract weights
    own_reference: bool  # whether it has weights beside the policy's frozen base
    group_size: int
    prompt_tokens: int
    trained: tuple[int, int]  # responses to a prompt in an update, and their tokens

    @classmethod
    def of(cls, config: Config, hardware: Hardware, prompt_tokens: int | None) -> "Workload":
        """Given `prompt_tokens`, it needs no data, reward or tokenizer: only the model's config.json.

        Responses from the data are then taken to have `rollout.max_new_tokens`, as sampled ones are.
        """
        if config.rollout.devices:
            raise ConfigError(
                "A plan does not model rollout.devices. Set rollout.devices=null, and name as --hardware only the "
                "devices that would train: that plan counts sampling on them too."
            )
        config, episodes = with_episodes(config)
        method, outset = in_episodes(build_method(config.method)[0], episodes), Outset.of(config)
        check_rollout(config, method)
        group_size, new_tokens = checked_group_size(config, method)[0], config.rollout.max_new_tokens
        mesh, declared = hardware.mesh(config.mesh), method.needs.rollout
        responses = sampled_responses(config, method, group_size)
        given = FORMS[method.form].fewest, new_tokens
        sizes = (config.batch_size, update_counts(config, method).minibatches)
        if prompt_tokens is None:
            task, examples, _ = build_task(config, outset, True, mesh, method, episodes)
            source, every = task.model, itertools.chain(examples, *task.eval_sets.values())
            prompt_tokens, given = max(len(example.ids) for example in every), room_for(examples)
            lengths = expected_lengths(examples, responses, *sizes)
            if not declared.samples:  # no row has both the longest prompt and the longest response
                largest = max(examples, key=lambda example: example.length)
                prompt_tokens, new_tokens = len(largest.ids), largest.length - len(largest.ids)
                given = given[0], new_tokens
        else:
            source = open_policy(config, method, mesh, training=True, with_tokenizer=False)
            lengths = uniform_lengths(prompt_tokens, responses._replace(sampled=responses.sampled or given[0]), *sizes)
        if not 0 < prompt_tokens <= (room := source.decoder.architecture.context - new_tokens):
            raise ConfigError(
                f"The prompt has {prompt_tokens} tokens, but beside rollout.max_new_tokens the model's context leaves "
                f"room for 1 to {room}. Change either."
            )
        method = corrected(config, method, source.decoder)
        decoder, reference = source.decoder, open_reference(config, method, source)
        critic = opened.decoder if (opened := open_critic(config, method, source)) else None
        if not hardware.is_tpu:
            decoder = dataclasses.replace(decoder, capacity=hardware.gpu_capacity)
            critic = critic and dataclasses.replace(critic, capacity=hardware.gpu_capacity)
        optimizers = build_optimizers(config, outset, method, decoder, critic)[0]
        updates = build_updates(config, decoder, method, reference, lengths)
        learner = Learner(decoder, method, optimizers, updates, critic)
        wanted = demand(config, method, group_size, prompt_tokens)
        crowded = learner.networks.reader.decoder
        layout = chosen_layout(config, decoder) or decoding_mesh(crowded, wanted, hardware.domain)
        rows = min(config.eval.batch_size, config.eval.limit or config.eval.batch_size)
        held_out = wanted._replace(groups=rows, group_size=1) if config.data.eval is not None else None
        shared = [each for each in (wanted if declared.samples else None, held_out) if each]

        def sampler(dtype: str, own: Demand) -> Sampler:
            model = dataclasses.replace(source, decoder=dataclasses.replace(decoder, dtype=dtype)).abstract().model()
            reserved = sampler_reserve(updates, critic)
            return Sampler(model, config.rollout.sampling(), own, layout, shared=shared, reserved=reserved)

        return cls(
            config,
            hardware,
            learner,
            sampler(config.rollout.dtype or decoder.dtype, wanted),
            held_out and sampler(decoder.dtype, held_out),
            reference.abstract().frozen() if reference else None,
            reference is not None and not (reference is source and decoder.lora),
            group_size,
            prompt_tokens,
            minibatch_shape(config, method, group_size, given)[1:],
        )

    @property
    def samples(self) -> bool:
        """Whether anything is generated, if only to evaluate."""
        return self.learner.method.needs.rollout.samples or bool(self.config.reward)

    @property
    def decoder(self) -> Network:
        return self.learner.decoder

    @property
    def view(self) -> tuple[int, int, int]:
        """[P, G, T] of a minibatch."""
        return self.config.batch_size // self.learner.updates.minibatches, *self.trained

    @property
    def base(self) -> Any:
        return self.decoder.abstract_base() if self.decoder.lora else None

    @functools.cached_property
    def rows(self) -> tuple[int, int]:
        """The longest row, and how many microbatches an update then has."""
        (prompts, group, tokens), mesh = self.view, self.decoder.mesh
        sizes, shared = (
            [self.prompt_tokens + tokens] * prompts * group,
            [0, *[self.prompt_tokens] * (group - 1)] * prompts,
        )
        groups = [place // group for place in range(len(sizes))]
        lengths = self.learner.networks.pack.shapes.holding(sizes[0], mesh).lengths
        return lengths[-1], len(arrange(sizes, shared, groups, lengths, mesh, self.learner.networks.by_group))

    @property
    def remat(self) -> str:
        return remat(self.learner.networks.reader.decoder, (row_shards(self.decoder.mesh), self.rows[0]))

    def resident(self) -> dict[str, int]:
        """Bytes per device that stay throughout."""
        params, optimizer = self.learner.policy.abstract
        critic = self.learner.critic and self.learner.critic.abstract()
        return {
            "parameters": device_bytes(params),
            "optimizer": device_bytes(optimizer) - host_bytes(optimizer),
            "frozen": device_bytes(self.base) + self.reference_bytes - self.offloaded().get("reference", 0),
            "actors' copy": device_bytes(abstract_snapshot(self.decoder)) * bool(self.config.rollout.lag),
            "reward models": reward_model_bytes(self.config, self.learner.method, self.decoder.mesh),
            "critic": device_bytes(critic) - host_bytes(critic),
        }

    @property
    def reference_bytes(self) -> int:
        """Bytes per device of the reference's own weights."""
        return device_bytes(self.reference.decoder.abstract_frozen()) if self.reference and self.own_reference else 0

    def offloaded(self) -> dict[str, int]:
        """Return the bytes of host memory that each offloaded part takes for one device."""
        critic = self.learner.critic and self.learner.critic.abstract()
        sizes = {"optimizer": host_bytes((self.learner.policy.abstract, critic)), "reference": self.reference_bytes}
        return {part: size for part, size in sizes.items() if part in self.config.offload}

    def method_extras(self) -> dict[str, int]:
        """Bytes per device, by arithmetic, that a method adds to sampling and to the policy's own update."""
        method, critic = self.learner.method, self.learner.critic
        gradient, second = device_bytes(self.decoder.abstract_params()), method.needs.samples_reference
        return {
            "sampling": second * decoding_bytes(self.sampler.network, self.decoder),
            "update": device_bytes(critic and critic.abstract()["params"]) + extra_gradients(method) * gradient,
        }
