from types import SimpleNamespace

import pytest
import torch
import triton

from reprise_kernels.devices import open_kernels, resolve_device, standing_in
from reprise_kernels.gpu.device import Chip, open_gpu
from reprise_kernels.interface import DeviceError
from tests.support.kernel_suite import LIMITS


@pytest.fixture
def card(monkeypatch):
    found = SimpleNamespace(name="Tesla T4", major=7, minor=5, multi_processor_count=40)
    utils = SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": 65_536})
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(utils=utils))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: found)
    return found


def test_a_gpu_that_is_too_old_is_refused_and_never_swapped_for_the_cpu(card):
    with pytest.raises(DeviceError, match=r"Tesla T4 has compute capability 7\.5.*8\.0 or more.*engine\.device=cpu"):
        open_kernels(resolve_device("auto"), "float16", LIMITS, 1)


def test_a_new_enough_gpu_is_described(card):
    card.name, card.major, card.minor = "A10", 8, 6
    assert open_gpu().chip == Chip("A10", 86, 40, 65_536)


def test_a_host_on_which_triton_cannot_build_its_launcher_is_told_what_it_lacks(card):
    def fail(index):
        raise RuntimeError("Failed to find C compiler")

    card.major, triton.runtime.driver.active.utils.get_device_properties = 9, fail
    with pytest.raises(DeviceError, match=r"Failed to find C compiler.*headers"):
        open_gpu()


def test_the_interpreter_cannot_be_reached_through_the_environment(card, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(DeviceError, match="TRITON_INTERPRET"):
        open_gpu()


def test_rocm_is_refused(card, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(DeviceError, match="NVIDIA"):
        open_gpu()


def test_a_stand_in_serves_only_within_its_block(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with standing_in(gpu):
        assert gpu.chip.name in open_kernels(resolve_device("auto"), "bfloat16", LIMITS, 1).name
    assert resolve_device("auto") == "cpu"
    with pytest.raises(DeviceError, match="sees no GPU"):
        resolve_device("cuda")
