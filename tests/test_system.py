"""Atomic writes, output permissions and thread limits."""

import os
import stat

import pytest

from fieldwise import system
from fieldwise.system import atomic_write


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def model_path(tmp_path):
    previous_umask = os.umask(0o022)
    path = tmp_path / "model.fw"
    path.touch()
    yield path
    os.umask(previous_umask)


@pytest.mark.parametrize(
    ("source_mode", "existing_mode", "expected_mode"),
    [
        (0o600, None, 0o600),
        (0o640, None, 0o640),
        (0o666, None, 0o644),  # The umask still applies.
        (0o400, None, 0o600),
        (0o600, 0o666, 0o600),
        (0o644, 0o600, 0o600),
    ],
)
def test_an_output_has_no_wider_permissions_than_its_source(
    model_path, source_mode, existing_mode, expected_mode
):
    model_path.chmod(source_mode)
    output_path = model_path.with_name("scores.csv")
    if existing_mode:
        output_path.touch()
        output_path.chmod(existing_mode)
    with atomic_write(output_path, permissions_source=model_path) as temporary_path:
        temporary_path.write_text("score\n")
        assert get_mode(temporary_path.parent) == 0o700
    assert get_mode(output_path) == expected_mode


@pytest.mark.parametrize(
    ("source_mode", "expected_mask"), [(0o640, 0o700), (0o604, 0o700), (0o664, 0o744)]
)
def test_group_permissions_do_not_transfer_to_another_group(model_path, source_mode, expected_mask):
    model_path.chmod(source_mode)
    other_group_id = model_path.stat().st_gid + 1
    assert system._compute_permission_mask(model_path, other_group_id) == expected_mask


def test_an_output_is_private_if_its_source_was_removed(model_path):
    model_path.unlink()
    output_path = model_path.with_name("scores.csv")
    with atomic_write(output_path, permissions_source=model_path):
        pass
    assert get_mode(output_path) == 0o600
