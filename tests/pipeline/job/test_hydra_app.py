"""A Hydra user's habits, and sweeps, through the `run` command."""

import re
import shlex
from pathlib import Path

import hydra
import pytest
import yaml
from hydra.core.global_hydra import GlobalHydra

from pipeline.errors import JobError
from pipeline.job.keys.overrides import compose_keys
from pipeline.run import main
from tests.support.jobs import ROOT, Driver, Result, questions, wait_for

GLOBAL = "# @package _global_\n"
SECRET_URL = "s3://key:hunter2hunter2@bucket/in.csv"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "work/conf").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


@pytest.fixture
def launched(monkeypatch):
    """Runs the command up to the launch, and gives the keys of each job."""

    def launched(line, expect=0):
        jobs = []

        def launch(job, folder):
            jobs.append(job.flat() | {"output.dir": folder.root.address})
            if job.seed == 13:
                raise JobError("The disk is full.")
            return "", 0

        monkeypatch.setattr("pipeline.job.launch.run_and_report", launch)
        assert main(shlex.split(line)) == expect
        return jobs

    return launched


def write(name, text):
    Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
    Path("conf", name).write_text(text, encoding="utf-8")


def holds(job, expected):
    return {key: job[key] for key in expected} == expected


def folders(jobs):
    return [str(Path(job["output.dir"]).relative_to(Path.cwd())) for job in jobs]


def test_cfg_shows_the_composed_job_which_is_itself_a_primary_config(launched, capsys):
    words = """dataset=file 'dataset.path=${ü}.csv' 'sampling.json_schema={"$defs": {"a": {}}}' output.dir=out"""
    assert launched(f"{words} sampling.n=4 --cfg job") == []
    shown = capsys.readouterr().out
    assert (yaml.safe_load(shown)["sampling"]["n"], yaml.safe_load(shown)["drafter"]["max_draft"]) == (4, 16)
    write("saved.yaml", shown)
    assert launched("-cd conf -cn saved") == launched(f"{words} sampling.n=4")


def test_cfg_resolves_and_selects(launched, capsys):
    write("output/mine.yaml", "dir: runs/${seed}")
    launched("-cd conf output=mine seed=5 --cfg job --resolve --package output")
    assert yaml.safe_load(capsys.readouterr().out) == {"dir": "runs/5"}
    launched("hydra/launcher=joblib -c hydra")
    assert "JoblibLauncher" in capsys.readouterr().out


def test_info_names_the_plug_ins_the_search_path_and_the_defaults(here):
    with Driver(["drafter=ngram", "dataset.system=Grüße, Welt", "--config-dir", "conf", "--info"], here / "log") as run:
        assert run.wait() == 0, run.stderr
    for named in ("JoblibLauncher", f"file://{ROOT}/conf", f"file://{here}/conf", "drafter/ngram", "Grüße, Welt"):
        assert named in run.stdout


def test_an_experiment_includes_another_and_lies_under_the_job_file_and_the_command_line(launched):
    write(
        "experiment/base.yaml", GLOBAL + "defaults: [{override /drafter: ngram}]\nseed: 1\nsampling: {n: 2, top_k: 3}"
    )
    write("experiment/big.yaml", GLOBAL + "defaults: [base]\nsampling: {n: 8, top_p: 0.5}\ndrafter: {max_draft: 4}")
    Path("job.yaml").write_text("sampling.top_k: 7\nseed: 2")
    (job,) = launched("--config-dir conf +experiment=big job=job.yaml seed=3 ~sampling.top_p")
    assert holds(job, {"drafter": "ngram", "drafter.max_draft": 4, "sampling.n": 8})
    assert holds(job, {"sampling.top_k": 7, "seed": 3, "sampling.top_p": None})


def test_the_manuals_example(launched):
    page = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    for name, text in re.findall(r"^`my-conf/(\S+)`:\n\n```yaml\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        write(name, text)
    (job,) = launched(re.search(r"pipeline.run (--config-dir .*)", page)[1].replace("my-conf", "conf"))
    assert (job["dataset.path"], folders([job])) == ("data/reviews.csv", ["outputs/best-of-8-seed-1"])


def test_the_shipped_experiment(launched):
    assert holds(*launched("+experiment=smoke"), {"executor": "local", "tracking": "none", "dataset.limit": 4})


@pytest.mark.parametrize(
    ("primary", "words"),
    [
        ("defaults: [config, {override drafter: ngram}, _self_]\nsampling: {n: 2}", "executor=local"),
        ("defaults: [{drafter: ngram}, {executor: '???'}, _self_]\nsampling: {n: 2}", "executor=local"),
        ("sampling: {n: 2}", "+drafter=ngram +executor=local"),
    ],
)
def test_a_primary_config_of_the_users_own_needs_only_what_it_changes(launched, here, primary, words):
    write("mine.yaml", primary)
    rest = "dataset.limit=1 output.dir=out"
    expected = launched(f"drafter=ngram sampling.n=2 executor=local {rest}")
    assert launched(f"--config-dir=conf --config-name mine {words} {rest}") == expected
    assert [file.name for file in here.iterdir()] == ["conf"]


@pytest.mark.parametrize(
    ("group", "text", "expected"),
    [
        ("dataset", "defaults: [openai-batch]\npath: a.jsonl", {"dataset": "openai-batch", "dataset.path": "a.jsonl"}),
        ("dataset", "path: a.csv\nprompt: body", {"dataset": "file", "dataset.prompt": "body"}),
        ("dataset", "name: a/b\nsplit: test", {"dataset": "hub", "dataset.split": "test"}),
        ("model", "name: a/b\ntemplate_args: {c: 1}", {"model.name": "a/b", "model.template_args": {"c": 1}}),
        ("sampling", "temperature: 0\nstop: '[END]'", {"sampling.temperature": 0.0, "sampling.stop": ["[END]"]}),
        ("drafter", "kind: model\nname: a/b", {"drafter": "model", "drafter.max_draft": 16}),
        ("engine", "max_sequences: 2", {"engine.max_sequences": 2, "engine.device": "auto"}),
        ("executor", "address: auto", {"executor": "ray", "executor.address": "auto"}),
        ("tracking", "defaults: [mlflow]\nexperiment: x", {"tracking": "mlflow", "tracking.experiment": "x"}),
        ("output", "export: [messages]", {"output.export": ["messages"]}),
    ],
)
def test_a_users_own_file_in_any_group(launched, group, text, expected):
    write(f"{group}/x.yaml", text)
    assert holds(*launched(f"-cd conf {group}=x"), expected)


def test_a_users_file_that_one_of_ours_hides_gets_a_warning(launched, capsys):
    write("config.yaml", "seed: 5")
    assert holds(*launched("-cd conf"), {"seed": 0})
    assert "Warning: conf/config.yaml is not used" in capsys.readouterr().err


def test_hydras_search_path_key_finds_a_users_files_too(launched, here):
    write("dataset/team/x.yaml", "path: a.csv")
    write("site/big.yaml", GLOBAL + "seed: 4")
    (job,) = launched(f"hydra.searchpath=[file://{here}/conf] dataset=team/x +site=big dataset.encoding=cp1251")
    assert holds(job, {"dataset.path": "a.csv", "dataset.encoding": "cp1251", "seed": 4})


def test_config_files_interpolate_and_words_do_not(launched, monkeypatch):
    monkeypatch.setenv("CHILDREN", "6")
    text = """
        root: /data
        dataset: {path: "${root}/${date}.jsonl", system: "Say ${model.revision}"}
        sampling: {n: "${oc.env:CHILDREN}"}
        model: {template_args: {a: "${seed}", b: 1, c: 2}}
        tracking: {experiment: "${hydra:runtime.choices.drafter}"}
    """
    write("experiment/x.yaml", GLOBAL + text)
    edits = "~model.template_args.b model.template_args.d=${seed}"
    (job,) = launched(f"-cd conf +experiment=x root=/Grüße date=2026-01-02 seed=9 model.revision=${{seed}} {edits}")
    assert holds(job, {"dataset.path": "/Grüße/2026-01-02.jsonl", "dataset.system": "Say ${seed}", "sampling.n": 6})
    assert holds(job, {"model.template_args": {"a": 9, "c": 2, "d": "${seed}"}, "tracking.experiment": "suffix"})
    assert holds(*launched("-cd conf +experiment=x model.template_args={e:1}"), {"model.template_args": {"e": 1}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GLOBAL + "sampling: {temprature: 1}", "In a config file: .* Did you mean sampling.temperature"),
        (GLOBAL + "sede: 1", "Did you mean seed"),
        (GLOBAL + "drafter: {name: a}", "is a key of drafter=model or mlp"),
        (GLOBAL + "drafter: {kind: eagle}", "drafter.kind must be one of"),
        (GLOBAL + "sampling.n: 2", "must be nested"),
        (GLOBAL + "dataset: file", "`defaults:` list"),
        (GLOBAL + "job: a.yaml", "only on the command line"),
        (GLOBAL + "sampling: {choices: [yes, no]}", "must be text, not True"),
        (GLOBAL + "seed: ${nothing}", "'nothing' not found"),
        (GLOBAL + "seed: [", r"x\.yaml\", line \d"),
        (GLOBAL + "defaults: [nothing]", "Could not load 'experiment/nothing'"),
        ("seed: 1", "@package _global_"),
    ],
)
def test_a_bad_config_file_is_refused_by_name(launched, capsys, text, message):
    write("experiment/x.yaml", text)
    assert launched("-cd conf +experiment=x", expect=2) == []
    assert re.search(message, capsys.readouterr().err)


def test_a_mandatory_value_must_be_given(launched, capsys):
    write("dataset/x.yaml", "path: a.csv\nprompt: ???")
    launched("-cd conf dataset=x", expect=2)
    assert "Missing mandatory value: dataset.prompt" in capsys.readouterr().err
    assert holds(*launched("-cd conf dataset=x dataset.prompt=body"), {"dataset.prompt": "body"})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-cd nowhere", "not a folder"),
        ("-cn nothing", "Cannot find primary config 'nothing'"),
        ("--cfg everything", "invalid choice"),
        ("-m --cfg job", "not allowed with"),
        ("--resolve", "go with --cfg"),
        ("--multi", "key=value"),
        ("-m hydra/launcher=nothing", "Could not find 'hydra/launcher/nothing'"),
        ("-m hydra/launcher=basic,joblib", "cannot sweep over its own"),
        ("-m seed=range(40) sampling.n=range(1,40)", "more than 1,000 jobs"),
        ("-m seed=range(0)", "sweeps over nothing"),
        ("-m sampling.top_p=0.5,0", "sampling.top_p must be"),
        (f"dataset.path={SECRET_URL} 'hydra.job.name=({SECRET_URL}'", "hydra"),
    ],
)
def test_a_bad_command_line_starts_no_job(launched, capsys, line, message):
    assert launched(line, expect=2) == []
    err = capsys.readouterr().err
    assert message in err
    assert "hunter2" not in err


@pytest.mark.parametrize(
    ("word", "values", "names"),
    [
        (
            "dataset.path=Grüße.csv,dt=1/b",
            ["Grüße.csv", "dt=1/b"],
            ["0-dataset.path-Gr-e.csv", "1-dataset.path-dt-1-b"],
        ),
        ("dataset.system='a, b',it's", ["a, b", "it's"], ["0-dataset.system-a-b", "1-dataset.system-it-s"]),
        (r"dataset.system=\${x}\\,???", ["\\${x}\\\\", "???"], ["0-dataset.system-x", "1-dataset.system"]),
        (r"dataset.system=a\,b", ["a,b"], ["0"]),
        ('sampling.stop=["a,]","b"],[c]', [["a,]", "b"], ["c"]], ["0-sampling.stop-a-b", "1-sampling.stop-c"]),
        ("+sampling.top_p=.50,1e0", [0.5, 1.0], ["0-sampling.top_p-.50", "1-sampling.top_p-1e0"]),
        ("seed=range(1,4,2)", [1, 3], ["0-seed-1", "1-seed-3"]),
        ("seed=range(1)", [0], ["0"]),
        ("drafter=glob(n*)", ["ngram", "none"], ["0-drafter-ngram", "1-drafter-none"]),
    ],
)
@pytest.mark.long
def test_a_sweep_has_the_values_and_the_subfolders_of_the_first_release(launched, word, values, names):
    jobs = launched(shlex.join([word, "-m", "output.dir=a,b"]))
    assert [job[word.partition("=")[0].lstrip("+")] for job in jobs] == values
    assert folders(jobs) == [f"a,b/{name}" for name in names]


def test_a_sweep_takes_a_key_twice_and_a_key_outside_hydras_grammar(launched):
    jobs = launched("-m seed=1,2 seed=3,4 output.dir=out")
    assert ([job["seed"] for job in jobs], folders(jobs)[2]) == ([3, 4, 3, 4], "out/2-seed-2-seed-3")
    jobs = launched("-m model.template_args.größe=range(2)")
    assert [job["model.template_args"] for job in jobs] == [{"größe": 0}, {"größe": 1}]


def test_a_sweep_reads_each_jobs_own_job_file_date_and_choices(launched):
    Path("a.yaml").write_text("executor.workers: 2\noutput.dir: a/{date}")
    Path("b.yaml").write_text("output.dir: b/{date}")
    jobs = launched("-m job=a.yaml,b.yaml executor=ray,local date=d")
    assert [job.get("executor.workers", "dropped") for job in jobs] == [2, "dropped", None, "dropped"]
    assert folders(jobs)[1:3] == ["a/d/1-job-a.yaml-executor-local", "b/d/2-job-b.yaml-executor-ray"]


def test_a_config_file_can_hold_the_sweep_and_experiments_can_be_swept(launched):
    write(
        "experiment/grid.yaml", GLOBAL + "hydra: {mode: MULTIRUN, sweeper: {params: {seed: '1,2', sampling.n: '3,4'}}}"
    )
    jobs = launched("-cd conf +experiment=grid sampling.n=5 output.dir=out")
    assert [(job["seed"], job["sampling.n"]) for job in jobs] == [(1, 5), (2, 5)]
    assert folders(jobs) == ["out/0-seed-1", "out/1-seed-2"]
    write("experiment/one.yaml", GLOBAL + "dataset: {limit: 1}\noutput: {dir: 'out/${hydra:job.num}'}")
    jobs = launched("-cd conf -m +experiment=smoke,one")
    assert ([job["dataset.limit"] for job in jobs], folders(jobs)[1]) == ([4, 1], "out/1/1-experiment-one")


@pytest.mark.parametrize("words", ["", "-m seed=1,2"])
def test_hydra_itself_leaves_no_file_unless_it_is_given_a_folder(launched, here, words):
    launched(f"dataset.path={SECRET_URL} {words}")
    assert [file.name for file in here.rglob("*")] == ["conf"]


def test_hydras_folders_are_the_run_folders_if_they_are_set(launched):
    assert folders(launched("hydra.run.dir=one")) == ["one"]
    assert Path("one/.hydra/config.yaml").exists()
    assert folders(launched("-m seed=5,6 hydra.sweep.dir=many")) == ["many/0", "many/1"]
    named = "-m seed=5,6 hydra.sweep.subdir=s${seed} output.dir=out"
    assert folders(launched(named)) == ["out/s5", "out/s6"]


@pytest.mark.parametrize(
    "words",
    ["", "-m drafter=none,ngram", "+experiment=timed", "+experiment=timed -m drafter=none,ngram", "job=dated.yaml"],
)
@pytest.mark.long
def test_a_failure_ends_a_sweep_and_the_printed_command_resumes_the_same_folder(launched, capsys, words):
    write("experiment/timed.yaml", GLOBAL + "output: {dir: 'out/${now:%H-%M-%S-%f}'}")
    Path("dated.yaml").write_text("dataset.path: '{date}.jsonl'")
    failed = launched(f"-cd conf seed=13 dataset.system={SECRET_URL} {words}", expect=1)
    err = capsys.readouterr().err
    assert (len(failed), err.count("Error"), "hunter2" in err) == (1, 1, False)
    resume = err.rpartition(" -m pipeline.run ")[2]
    assert ("date=" in resume) == ("dated" in words)
    assert folders(launched(resume, expect=1)) == folders(failed)


@pytest.mark.long
def test_joblib_runs_a_sweep_in_other_processes_with_the_same_outputs(jobs, here):
    rows = jobs.write([*questions(2), {"id": "bad", "turns": [""]}])
    sweep = ("--multirun", "seed=1,2", "dataset.system=Grüße ${x}")
    expected = jobs.run(rows, *sweep, expect=3).folder
    launcher = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "engine.threads=1")
    with jobs.start(rows, *sweep, *launcher, folder=here / "out") as driver:
        assert driver.wait(400) == 3, driver.stderr
    for name in ("0-seed-1", "1-seed-2"):
        run = Result(here / "out" / name)
        assert run.parts == Result(expected / name).parts
        assert f"Digest: {run.summary['digest']}" in driver.stdout
    pids = set(re.findall(r"process (\d+)", driver.stderr))
    assert pids
    assert str(driver.process.pid) not in pids


@pytest.mark.long
def test_a_failure_under_joblib_is_reported_and_leaves_no_process(jobs, here):
    launcher = ("--multirun", "seed=1,2", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    with jobs.start("missing.csv", *launcher, folder=here / "out") as driver:
        driver.until(lambda: "Job " in driver.stdout)
        assert driver.family()
        assert driver.wait() == 2
        wait_for(lambda: not driver.family(), 60)
    assert driver.stderr.splitlines()[-1].endswith("missing.csv, which does not exist.")


def test_the_caller_may_be_a_hydra_application_itself(here):
    write("config.yaml", "theirs: 1")
    with hydra.initialize_config_dir(str(here / "conf"), version_base="1.3"):
        assert compose_keys({"sampling.n": 2}).sampling.n == 2
        assert hydra.compose("config") == {"theirs": 1}
    assert not GlobalHydra.instance().is_initialized()
