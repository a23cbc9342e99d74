"""`jaxrl-llm plan` estimates a config's memory and step time on named hardware, without that hardware or weights.

`hardware` describes the devices, `workload` builds the config's largest step with abstract weights, `estimates`
measures that step, `splits` compares values of `rollout.devices`, and `verdict` says whether the step fits.
"""
