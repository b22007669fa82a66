import pytest

from reprise_kernels import devices
from reprise_kernels.interface import DeviceError


@pytest.mark.parametrize(("cuda", "said"), [("13.0", "for CUDA 13.0"), (None, "without CUDA")])
def test_a_gpu_that_torch_cannot_use_is_explained_by_its_build_and_the_driver(
    tmp_path, monkeypatch, caplog, cuda, said
):
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  470.82.01  Wed Oct 27 2021")
    monkeypatch.setattr(devices, "_DRIVER_VERSION", tmp_path / "version")
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cause = f"built {said}, and the NVIDIA driver is 470.82.01."
    with pytest.raises(DeviceError, match=cause):
        devices.resolve_device("cuda")
    assert devices.resolve_device("auto") == "cpu"
    assert cause in caplog.text
