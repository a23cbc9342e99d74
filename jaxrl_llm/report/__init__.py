"""`jaxrl-llm report`: one HTML page that compares runs.

Python reads the logs, thins the curves and makes the fits. The scripts in `assets/` only draw. JAX is not imported.
"""
