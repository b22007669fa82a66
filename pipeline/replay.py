"""`python -m pipeline.replay DIR`: score the model-free drafters on a finished run, without the model's weights."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from pipeline.command import guarded, leave, parser_for
from pipeline.engine.speculation.drafter_config import NgramConfig, SuffixConfig
from pipeline.errors import UsageError

if TYPE_CHECKING:
    from drafters.simulator import Recorded

_COLUMNS = {
    "drafter": "Drafter",
    "max_draft": "max_draft",
    "num_drafts": "Drafts",
    "num_draft_tokens": "Drafted",
    "num_accepted_tokens": "Accepted",
    "mean_acceptance_length": "Mean length",
    "tokens_per_step": "Tokens per step",
    "acceptance_per_position": "Acceptance by position",
}
_POSITIONS_SHOWN = 5


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    parser = parser_for(
        "replay",
        "Score the model-free drafters on a finished run. The figures are those of the same job with "
        "engine.max_sequences=1 drafter.adaptive=false on one worker, from an empty cache.",
    )
    add, defaults = parser.add_argument, SuffixConfig()
    add("folder", metavar="DIR", help="a run folder, as a path or a URL")
    add("--max-draft", type=int, nargs="+", default=[defaults.max_draft], metavar="N", help="default: %(default)s")
    add("--max-tokens", type=int, default=defaults.max_tokens, metavar="N", help="that the suffix cache holds")
    add("--limit", type=int, metavar="N", help="replay only the first N completions")
    add("--model", metavar="NAME", help="a hub id or folder with the run's tokenizer, if its model has moved")
    add("--json", action="store_true", help="print a JSON object for each line of the table")
    options = parser.parse_args(argv)
    return guarded(lambda: _replay(options))


def _replay(options: argparse.Namespace) -> int:
    for max_draft in options.max_draft:
        SuffixConfig(max_draft=max_draft, max_tokens=options.max_tokens)  # refuses bad values
    if options.limit is not None and not 1 <= options.limit <= sys.maxsize:
        raise UsageError(f"--limit must be a number of completions from 1, not {options.limit}.")
    completions = [recorded for _, recorded in islice(read(options.folder, options.model), options.limit)]
    if not completions:
        raise UsageError(f"Every completion in {options.folder} holds an error, so there is nothing to replay.")
    lines = list(_scores(completions, options.max_draft, options.max_tokens))
    print("\n".join(map(json.dumps, lines)) if options.json else _table(lines))
    return 0


def read(folder: str, model: str | None = None) -> Iterator[tuple[int, Recorded]]:
    """The completions without an error, each with its row, in the order in which one sequence at a time makes them."""
    from pipeline.data.store.reader import open_run

    run = open_run(folder, finished=True)

    import numpy as np

    from drafters.simulator import Recorded
    from pipeline.data.chat import Renderer
    from pipeline.data.reading import Reading
    from pipeline.data.store.run_tokenizer import tokenizer_of
    from pipeline.generation.conversation import sampling_params_of

    manifest, warned = run.manifest, False
    renderer = Renderer(tokenizer_of(run, model), {})
    reading = Reading(**manifest.reading)
    for row in run.completions(["row", "id", "prompt", "prompt_tokens", "token_ids", "error", "input"]):
        if row["error"] is not None:
            continue
        sample = reading.sample(row["row"], row["input"])
        params = sampling_params_of(sample, manifest.sampling)
        if not warned and params.constraint:
            warned = True
            print("Warning: a run also drafts the tokens that a grammar forces, and replay does not.", file=sys.stderr)
        prompt = renderer.encode(row["prompt"], sample)
        if len(prompt) != row["prompt_tokens"]:
            raise UsageError(
                f"The tokenizer in {model or manifest.model['name']} is not the run's: it makes {len(prompt)} tokens "
                f"of the prompt of id {row['id']!r}, which had {row['prompt_tokens']}. "
                "Name the run's own with --model."
            )
        allowed = min(params.max_tokens, manifest.identity["model.max_context"] - len(prompt))
        yield row["row"], Recorded(np.array(prompt, np.int32), np.array(row["token_ids"], np.int32), allowed)


def _scores(completions: list[Recorded], max_drafts: list[int], max_tokens: int) -> Iterator[dict[str, Any]]:
    from drafters.simulator import passes
    from pipeline.data.store.stats import Tally
    from pipeline.engine.speculation.drafter_factory import make_model_free_drafter

    configs = {
        "ngram": NgramConfig(),
        "suffix path": SuffixConfig(max_tokens=max_tokens, tree=False),
        "suffix tree": SuffixConfig(max_tokens=max_tokens, tree=True),
    }
    for name, config in configs.items():
        for max_draft in max_drafts:
            drafter = make_model_free_drafter(config, max_sequences=1)
            assert drafter is not None
            tally = Tally.of(passes(drafter, completions, max_draft))
            yield {"drafter": name, "max_draft": max_draft} | tally.figures()


def _table(lines: list[dict[str, Any]]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, list):
            return " ".join(f"{share:.2f}" for share in value[:_POSITIONS_SHOWN])
        if isinstance(value, float):
            return f"{value:.3f}"
        return f"{value:,}" if isinstance(value, int) else value

    rows = [list(_COLUMNS.values())] + [[shown(line[key]) for key in _COLUMNS] for line in lines]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), shares])
        for name, *numbers, shares in rows
    )


if __name__ == "__main__":
    leave(main())
