"""`python -m pipeline.run [key=value ...]`: run or resume a job."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from pipeline.command import command_line, guarded, leave, parser_for, print_help
from pipeline.data.store.credentials import redact
from pipeline.errors import UsageError
from pipeline.job.job_config import PRIMARY_CONFIG
from pipeline.job.keys.usage import describe_keys

_DESCRIPTION = """\
Runs a job, or resumes the one in output.dir.

A text key takes its value as it is. A list or object key takes JSON, @file or [a,b]; a list key takes one item too.
Exit codes: 0 done; 2 bad configuration or input; 3 done, but some rows hold an error; 130, 143 stopped; 1 failed."""
_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit code."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = _parser()
    if {"-h", "--help"}.intersection(arguments):
        return print_help(f"{parser.format_help()}\n{describe_keys()}")
    return guarded(lambda: _run(parser, arguments), resume=lambda: command_line("run", *map(redact, arguments)))


def _parser() -> argparse.ArgumentParser:
    """Hydra's flags. Its own parser would import all of Hydra for --help."""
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


def _run(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    """Extends the arguments, so that they resume the job."""
    from pipeline.job.hydra_app import Application
    from pipeline.job.keys.composer import Composer
    from pipeline.job.keys.setting import Word

    try:
        options, words = parser.parse_known_args(arguments)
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
