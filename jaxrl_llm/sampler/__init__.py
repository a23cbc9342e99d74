"""The sampler generates responses on the devices, from the learner's own weights.

`generate.Sampler` is the entry point. `scheduler` does continuous batching and `prefix_cache` does prefix caching, both
on the host. `engine` runs the compiled prefill and decode programs of `programs` over the paged KV cache of `kv_cache`,
with one of the attention kernels in `paged`.
"""
