"""Data that is too deep or expands too far is rejected, and read errors name their cause."""

import base64
import errno
import io
import zipfile

import numpy as np
import pytest
import torch

from fairseq_dynfusion.checkpoint import stored
from fairseq_dynfusion.checkpoint.files import DamagedCheckpointError, read_checkpoint
from fairseq_dynfusion.errors import InputError

STATE = {"model": {}, "cfg": {}}


def build_nested_list(depth, width):
    value = [0]
    for _ in range(depth):
        value = [value] * width
    return value


def build_cycle():
    value = []
    value.append(value)
    return value


def pack_document(document):
    buffer = io.BytesIO()
    np.savez_compressed(buffer, document=np.frombuffer(document, np.uint8))
    return base64.b64encode(buffer.getvalue()).decode()


@pytest.mark.parametrize("key", ["cfg", "extra_state"])
@pytest.mark.parametrize(
    "build_value, message",
    [
        (lambda: build_nested_list(200, 1), "nested more than 50 levels"),
        (build_cycle, "nested more than 50 levels"),
        (lambda: build_nested_list(20, 100), "repeat more than 500,000 items"),
    ],
)
def test_deep_or_self_expanding_data_is_rejected(tmp_path, key, build_value, message):
    torch.save({**STATE, key: {"value": build_value()}}, tmp_path / "model.pt")
    with pytest.raises(InputError, match=message):
        read_checkpoint(tmp_path / "model.pt")


def test_decompression_bomb_is_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", bytes(2**25))
    with pytest.raises(InputError, match="expand to 33,554,432"):
        read_checkpoint(tmp_path / "model.pt")


@pytest.mark.parametrize(
    "build_blob, message",
    [
        (lambda: pack_document(b"[" * 10**6), "nested too deeply"),
        (lambda: pack_document(b"[" * 99 + b"]" * 99), "nested more than 50 levels"),
        (lambda: pack_document(b" " * 2**25), "compressed bytes expand"),
        (lambda: stored.pack_metadata({})[:40], "not a zip file"),
    ],
)
def test_invalid_stored_option_is_rejected(build_blob, message):
    with pytest.raises(InputError, match=f"`stored` option is invalid: .*{message}"):
        stored.unpack_metadata(build_blob())


@pytest.mark.parametrize(
    "error, expected_type, message",
    [
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), MemoryError, "out of memory"),
        (PermissionError(errno.EACCES, "Permission denied"), InputError, "Permission denied"),
        (OSError(errno.EIO, "Input/output error"), InputError, "Input/output error"),
    ],
)
def test_system_errors_name_their_cause(tmp_path, monkeypatch, error, expected_type, message):
    def raise_error(*_, **__):
        raise error

    torch.save(STATE, tmp_path / "model.pt")
    monkeypatch.setattr(torch, "load", raise_error)
    with pytest.raises(expected_type, match=message):
        read_checkpoint(tmp_path / "model.pt")


def test_unsupported_pickle_protocol_is_not_reported_as_truncation(tmp_path):
    torch.save(STATE, tmp_path / "model.pt", pickle_protocol=4)
    with pytest.raises(InputError, match="weights_only=True. rejects it") as raised:
        read_checkpoint(tmp_path / "model.pt")
    assert not isinstance(raised.value, DamagedCheckpointError)
