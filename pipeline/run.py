"""`python -m pipeline.run [key=value ...]`: run or resume a job."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from pipeline.cluster.ray.standby import standby_worker
from pipeline.command import command_line, guarded, leave, parser_for, print_help
from pipeline.data.store.credentials import redact
from pipeline.errors import UsageError

_DESCRIPTION = """\
Runs a job, or resumes the one in output.dir.

A text key takes its value as it is. A list or object key takes JSON, @file or [a,b]; a list key takes one item too.
Exit codes: 0 done; 2 bad configuration or input; 3 done, but some rows hold an error; 130, 143 stopped; 1 failed."""
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if {"-h", "--help"}.intersection(arguments):
        from pipeline.job.keys.usage import describe_keys

        return print_help(f"{_parser().format_help()}\n{describe_keys()}")

    def run() -> int:
        with standby_worker(wanted=_looks_like_a_plain_job(arguments)):
            return _run(arguments)

    return guarded(run, resume=lambda: command_line("run", *map(redact, arguments)))


def _looks_like_a_plain_job(arguments: Sequence[str]) -> bool:
    """A guess, as Hydra takes half a second to know. A wrong one costs only time: `run_job` decides anew."""
    return not any(word.startswith(("-", "executor", "dry_run")) and word != "executor=ray" for word in arguments)


def _parser() -> argparse.ArgumentParser:
    """Hydra's flags. Its own parser would import all of Hydra for --help."""
    from pipeline.job.job_config import PRIMARY_CONFIG

    parser = parser_for("run", _DESCRIPTION)
    parser.usage = "%(prog)s [options] [key=value ...]"
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.exit_on_error = False
    add, add_action = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add_action("-m", "--multirun", action="store_true", help="sweep at commas; each job gets a subfolder of output.dir")
    add_action("-c", "--cfg", choices=("job", "hydra", "all"), help="show the composed config, and run nothing")
    add_action("-i", "--info", nargs="?", const="all", choices=_INFO_TOPICS, help="show what Hydra found, and where")
    add("--resolve", action="store_true", help="with --cfg: resolve the interpolations")
    add("-p", "--package", metavar="KEY", help="with --cfg: show only this part")
    add("-cd", "--config-dir", metavar="DIR", help="a folder of your own config files")
    add("-cn", "--config-name", metavar="NAME", default=PRIMARY_CONFIG, help="the primary config file")
    return parser


def _run(arguments: list[str]) -> int:
    """Extends the arguments, so that they resume the job."""
    from pipeline.job.hydra_app import Application
    from pipeline.job.keys.composer import Composer
    from pipeline.job.keys.setting import Word

    try:
        options, words = _parser().parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise UsageError(redact(f"{error}. See --help.")) from None
    if (options.resolve or options.package) and not options.cfg:
        raise UsageError("--resolve and --package go with --cfg, as in `--cfg job --resolve`.")
    application = Application(Composer(options.config_name, options.config_dir), list(map(Word.parse, words)))
    if options.cfg:
        application.show_config(options.cfg, options.package, options.resolve)
        return 0
    if options.info:
        application.show_info(options.info)
        return 0
    try:
        return 3 if application.run(options.multirun) else 0
    finally:
        arguments += application.resume_words()


if __name__ == "__main__":
    leave(main())
