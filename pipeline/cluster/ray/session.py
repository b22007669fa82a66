"""Start an embedded Ray or join a running one, and leave nothing of ours behind."""

from __future__ import annotations

import contextlib
import logging
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import psutil

from pipeline.cluster.executor_config import ExecutorConfig, RayConfig
from pipeline.cluster.ray.environment import EMBEDDED_VARIABLES, NO_USAGE_STATS, stop_signals_blocked
from pipeline.cluster.ray.standby import dismiss_standby, launcher_words
from pipeline.data.store.credentials import redact
from pipeline.errors import JobError, UsageError
from pipeline.signals import handlers_kept

log = logging.getLogger(__name__)

_EMBEDDED: dict[str, Any] = {
    "include_dashboard": False,
    "object_store_memory": 128 << 20,  # only the suffix cache's larger messages pass through it
    "_system_config": {
        "worker_niceness": 0,  # at Ray's 15, any other program would starve the workers
        # Less background work: when it takes a core from one kernel thread, the others wait at their next barrier.
        "enable_metrics_collection": False,
        "task_events_report_interval_ms": 0,
        "event_stats": False,
        "prestart_worker_first_driver": False,
        "raylet_report_resources_period_milliseconds": 1000,
        "memory_monitor_refresh_ms": 1000,
        # A raylet sometimes calls its object store before that listens, and would try again only after a second.
        "raylet_client_connect_timeout_milliseconds": 50,
        "raylet_client_num_connect_attempts": 200,
    },
}
_NO_LOGS: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
# No option of ray.init leaves these processes out. The API server runs even with no dashboard and no usage statistics,
# and asks the clouds' metadata addresses where it is. The autoscaler and the log monitor only take time to start.
_NOT_STARTED = ("start_api_server", "start_monitor", "start_log_monitor")
# A raylet must have a dashboard agent, and waits seconds for its ports. There are no metrics and no jobs to serve, so
# ours is a shell that has no ports. It reads a pipe from the raylet, and so ends when the raylet does.
_IDLE_AGENT = (
    '--dashboard_agent_command=sh -c "read -r _"',
    "--metrics-agent-port=-1",
    "--metrics_export_port=-1",
    "--dashboard_agent_listen_port=-1",
)
# It waits as long for the agent that prepares runtime environments. A job has one only through these variables.
_IDLE_RUNTIME_ENV_AGENT = ('--runtime_env_agent_command=sh -c "read -r _"', "--runtime_env_agent_port=-1")
_RUNTIME_ENV_VARIABLES = ("RAY_RUNTIME_ENV_HOOK", "RAY_JOB_CONFIG_JSON_ENV_VAR")
_WORKER_COMMAND = "--python_worker_command="
_PIPE_TO_AGENTS = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}
_MAX_FOLDER_BYTES = 39  # Ray adds up to 64 for a socket, whose path may have 103 on macOS and 107 on Linux


@contextlib.contextmanager
def ray_session(config: RayConfig, **resources: Any) -> Iterator[None]:
    """A Ray that the caller has connected to already is used as it is, and left running.

    `resources`, such as `num_gpus`, replace those that an embedded Ray detects.
    """
    if _is_connected():
        yield
        return
    for name, value in (NO_USAGE_STATS if config.address else EMBEDDED_VARIABLES).items():
        os.environ.setdefault(name, value)
    if config.address is None and os.environ.get("RAY_ADDRESS"):
        log.warning("RAY_ADDRESS is set, but the job starts a Ray of its own. To join, set executor.address=auto.")
    import ray

    earlier, links = set(psutil.Process().children()), contextlib.ExitStack()
    try:
        with handlers_kept():
            if config.address is None:
                _start_embedded(ray, resources, links.enter_context(_short_path_to_rays_folder()))
            else:
                _join(ray, config.address)
        agents = [process for process in _started_since(earlier) if _command_has(process, "agent")]
        with _kill_if_driver_dies(agents):
            yield
    finally:
        processes = _started_since(earlier)  # Ray's own shutdown misses those of a start that was cut short
        _shut_down(ray)
        dismiss_standby()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        links.close()


def can_use_standby(config: ExecutorConfig) -> bool:
    """Whether the job will start a Ray of its own, whose first worker may have the whole machine.

    With several GPUs the relay may start first and take the standby, which then saves no time.
    """
    if not isinstance(config, RayConfig) or config.address or (config.workers or 1) > 1:
        return False
    return not _is_connected() and not _has_runtime_env()


def _is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _has_runtime_env() -> bool:
    under_uv = os.environ.get("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0").lower() in ("1", "true")
    return under_uv or any(name in os.environ for name in _RUNTIME_ENV_VARIABLES)


@contextlib.contextmanager
def _short_path_to_rays_folder() -> Iterator[str]:
    """Ray's files stay in the temporary folder. If that path is too long for a socket, it gets a link in /tmp."""
    folder = os.path.abspath(os.path.join(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray"))
    with contextlib.ExitStack() as cleanup:
        if len(os.fsencode(folder)) > _MAX_FOLDER_BYTES:
            try:
                os.makedirs(folder, exist_ok=True)
                link = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory(None, "reprise-", "/tmp")), "ray")
                os.symlink(folder, link)
            except OSError as error:
                raise UsageError(
                    f"{folder} is too long a path for Ray's sockets, and no link to it can be made: {error}. "
                    "Set RAY_TMPDIR to a short path that can be written, or use executor=local."
                ) from None
            folder = link
        yield folder


def _start_embedded(ray: Any, resources: dict[str, Any], folder: str) -> None:
    try:
        from ray._private import services, utils
        from ray._private.node import Node

        start = services.start_ray_process

        def start_our_way(command: list[str], kind: str, **options: Any) -> Any:
            if kind == "raylet":
                command = _raylet_command(command)
                options["env_updates"] = (options.get("env_updates") or {}) | _PIPE_TO_AGENTS
            with stop_signals_blocked():
                return start(command, kind, **options)

        with contextlib.ExitStack() as patches:
            for method in _NOT_STARTED:
                patches.enter_context(_patched(Node, method, lambda *_, **__: None))
            patches.enter_context(_patched(services, "start_ray_process", start_our_way))
            # To choose an option for the dashboard agent, Ray would import the dashboard's libraries.
            patches.enter_context(_patched(utils, "get_dashboard_dependency_error", lambda: None))
            ray.init("local", job_config=_job_config(), _temp_dir=folder, **_EMBEDDED, **resources, **_NO_LOGS)
    except Exception as error:
        raise JobError(
            f"Ray {ray.__version__} did not start: {str(error).rstrip('.')}. Install the version in constraints.txt, "
            "or run without it, with executor=local."
        ) from None


def _raylet_command(command: list[str]) -> list[str]:
    """Ray's own command, with our options after it. The last of an option's values counts."""
    if _has_runtime_env():
        return [*command, *_IDLE_AGENT]
    [given] = [word.removeprefix(_WORKER_COMMAND) for word in command if word.startswith(_WORKER_COMMAND)]
    python, runtime_env_script, *words = shlex.split(given)  # the raylet drops that script, if it finds it there
    worker_command = _WORKER_COMMAND + shlex.join([python, runtime_env_script, *launcher_words(), *words])
    return [*command, *_IDLE_AGENT, *_IDLE_RUNTIME_ENV_AGENT, worker_command]


def _shut_down(ray: Any) -> None:
    """Ray would first send SIGTERM to each of its processes, and wait a second for it."""
    from ray._private.node import Node

    kill_all = Node.kill_all_processes
    with _patched(Node, "kill_all_processes", lambda node, **_: kill_all(node, check_alive=False, wait=True)):
        ray.shutdown()


@contextlib.contextmanager
def _patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Raises AttributeError if Ray has renamed the target, so that it never starts without the patch."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _join(ray: Any, address: str) -> None:
    if "://" in address:
        raise UsageError(
            f"executor.address is {redact(address)}, but must be the head node's HOST:PORT, or auto. "
            "From outside the cluster, use `ray job submit` with executor.address=auto."
        )
    try:
        host, _, port = address.rpartition(":")
        if port.isdigit():  # Ray itself would try for minutes
            socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
        ray.init(address, job_config=_job_config(), **_NO_LOGS)
    except (OSError, OverflowError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        if str(error).startswith("Version mismatch"):  # Ray's message has both sides' versions
            raise UsageError(
                f"Cannot join the Ray cluster at executor.address={address}. {' '.join(str(error).split())}. "
                "Run the job with the cluster's versions of Ray and Python."
            ) from None
        raise JobError(
            f"Cannot join the Ray cluster at executor.address={address}: {str(error).rstrip('.')}. "
            "Check that it is running, or leave the key out for an embedded Ray."
        ) from None


def _job_config() -> Any:
    """Ray puts the working folder first on the workers' path, where a user's own pipeline.py would replace ours."""
    from ray.job_config import JobConfig

    class WithTheDriversPath(JobConfig):
        def _serialize(self) -> Any:
            ours = set(map(os.path.abspath, sys.path))
            self._py_driver_sys_path: list[str] = [folder for folder in self._py_driver_sys_path if folder in ours]
            return super()._serialize()

    return WithTheDriversPath()


@contextlib.contextmanager
def _kill_if_driver_dies(processes: list[psutil.Process]) -> Iterator[None]:
    """Ray's agents outlive a killed driver by a minute. A shell kills them if our pipe to it breaks."""
    if not processes:
        yield
        return
    command = ["sh", "-c", 'read -r _ || kill -KILL "$@"', "sh", *(str(process.pid) for process in processes)]
    watcher = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)
    try:
        yield
    finally:
        watcher.communicate(b"\n")


def _started_since(earlier: set[psutil.Process]) -> list[psutil.Process]:
    """Ray's processes among our new children, and all that they have started."""
    processes = []
    for child in set(psutil.Process().children()) - earlier:
        if _command_has(child, f"{os.sep}ray{os.sep}"):
            with contextlib.suppress(psutil.Error):
                processes += [child, *child.children(recursive=True)]
    return processes


def _command_has(process: psutil.Process, word: str) -> bool:
    """Whether the word is in the process's title, program or script."""
    try:
        return any(word in part.lower() for part in process.cmdline()[:3] if not part.startswith("--"))
    except psutil.Error:
        return False
