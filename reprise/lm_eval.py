"""lm-eval's back end `reprise`, for releases of lm-eval that do not read entry points.

Importing this module registers it. `python -m reprise.lm_eval` is lm-eval's own command, with it registered.
"""

import lm_eval.models  # noqa: F401  # it registers its own back ends only while there is no other
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import register_model

from pipeline.llm.lm_eval_model import RepriseLM

__all__ = ["RepriseLM"]

register_model("reprise")(RepriseLM)

if __name__ == "__main__":
    cli_evaluate()
