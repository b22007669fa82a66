import hashlib

import pytest

from pipeline.model import files

NAME, XET_HASH = "a" * 64, "b" * 64


@pytest.mark.parametrize("shared", [False, True], ids=["a blob", "a link to the Xet store"])
def test_a_file_in_the_hubs_cache_is_not_read_for_its_hash(tmp_path, shared):
    blob, stored = tmp_path / "models--a--b/blobs" / NAME, tmp_path / "blobs/bb" / XET_HASH
    file = tmp_path / "models--a--b/snapshots/1/model.safetensors"
    for path in (blob, stored, file):
        path.parent.mkdir(parents=True)
    stored.write_bytes(b"weights")
    if shared:
        blob.symlink_to(f"../../blobs/bb/{XET_HASH}")
    else:
        blob.write_bytes(b"weights")
    file.symlink_to(f"../../blobs/{NAME}")
    (tmp_path / "own").symlink_to(file)
    (tmp_path / "into-the-store").symlink_to(stored)
    assert files.sha256(file) == files.sha256(tmp_path / "own") == NAME
    assert files.sha256(tmp_path / "into-the-store") == hashlib.sha256(b"weights").hexdigest()


def test_the_log_says_when_weights_are_downloaded(tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO")
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *_, **__: (tmp_path / "model.safetensors").touch() or ""
    )
    for _ in range(2):
        files.fetch_weights("a/b", tmp_path, "commit", "model.name")
    assert caplog.text.count("Downloading the weights of a/b") == 1
