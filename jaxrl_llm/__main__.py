"""`python -m jaxrl_llm` is the `jaxrl-llm` command."""

import sys

from jaxrl_llm.cli.main import main

sys.exit(main())
