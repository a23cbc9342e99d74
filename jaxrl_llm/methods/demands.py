"""What the loop asks of a method, so as to supply what it needs and compute no more."""

from jaxrl_llm.kernels.protocol import POLICY_OUTPUTS
from jaxrl_llm.methods.arrays import is_stateful
from jaxrl_llm.methods.inputs import named as named
from jaxrl_llm.methods.method import Method
from jaxrl_llm.parts import Part, parameters, takes_anything, unbind
from jaxrl_llm.rollouts import independent
from jaxrl_llm.rollouts.declarations import Declaration

VALUES = frozenset({"values", "old_values"})
MODEL_OUTPUTS = VALUES | {*POLICY_OUTPUTS, "old_logp", "ref_logp"}


def credit_parts(method: Method) -> tuple[Part, ...]:
    """Those whose results are fixed before a batch's first update."""
    targets = (method.critic.targets,) if method.critic and method.critic.targets else ()
    return (*method.costs, *filter(None, [method.advantage]), *method.adjustments, *targets)


def advantage_reads(method: Method) -> frozenset[str]:
    """The models' outputs that the advantages must wait for."""
    parts = credit_parts(method)
    return MODEL_OUTPUTS if any(map(takes_anything, parts)) else named(parts) & MODEL_OUTPUTS


def needed_ahead(method: Method, updates: int) -> set[str]:
    """The outputs that take a pass of their own before the updates. With one update, the old model is the model."""
    needed = set(advantage_reads(method))
    if updates > 1 or method.step:
        ratio_is_read = method.advantage or "log_ratio" in named(method.kernels)
        read = named(part for part in method.kernels if ratio_is_read or part is not method.ratio)
        kept = named(filter(is_stateful, method.kernels))
        kept |= named([method.score]) if method.score and "score" in kept else set()
        needed |= read & {"old_logp", "old_values"} | kept & MODEL_OUTPUTS
    elif not method.critic:
        return set()
    return {name.removeprefix("old_") for name in needed}


def reads_anything(method: Method) -> bool:
    """Whether a kernel has `**kwargs`, so that its signature does not say what it reads."""
    return any(map(takes_anything, method.kernels))


def advantage_per_minibatch(method: Method) -> bool:
    return any(_promises(part, "per_minibatch") for part in credit_parts(method))


def needs_reference(method: Method) -> bool:
    return bool({"ref_logp", "divergence", "mismatched"} & named(method.kernels)) or samples_reference(method)


def samples_reference(method: Method) -> bool:
    return "reference" in parameters(method.rollout)


def reference_can_run_early(method: Method) -> bool:
    """Whether `ref_logp` is needed for just the responses that are scored, whatever their scores."""
    whole = method.rollout is independent and not (method.select or method.refill or method.paired)
    return whole and "ref_logp" in named(method.kernels)


def declared(method: Method) -> Declaration:
    """What its rollout says of itself."""
    return getattr(unbind(method.rollout)[0], "declaration", Declaration())


def loss_parts(method: Method) -> list[Part]:
    """Those of the policy's loss."""
    chains = *method.corrections, *method.penalties, *method.terms
    return [method.ratio, *filter(None, [method.score]), method.surrogate, method.weights, *chains]


def separable(method: Method, promise: str = "per_response") -> bool:
    """Whether, given the advantages, each response's or group's gradient can be taken alone, one network at a time."""
    parts = loss_parts(method)
    if critic := method.critic:
        own = [part for part in (critic.loss, critic.weights) if part]
        crossed = named(parts) & VALUES or named(own) & {*POLICY_OUTPUTS, "old_logp", "log_ratio", "score"}
        if critic.network == "own" and crossed:
            return False
        parts += own
    return all(_promises(part, promise) for part in parts)


def idle_without_advantage(method: Method) -> bool:
    """Whether a response whose advantage is 0 adds nothing to the loss or its gradient."""
    more = method.penalties or method.terms or method.critic or method.step or method.init()
    return separable(method) and not more and _promises(method.surrogate, "scales_with_advantage")


def is_off_policy(method: Method) -> bool:
    """Whether its surrogate is right on any sampler's responses."""
    return _promises(method.surrogate, "off_policy")


def _promises(part: Part, promise: str) -> bool:
    return getattr(unbind(part)[0], promise, False)
