"""`jaxrl-llm plan` estimates a config's memory and step time on named hardware, without that hardware or weights.

`hardware` describes the devices, `workload` builds the config's largest step with abstract weights, `estimates`
measures that step, and `verdict` says whether it fits.
"""
