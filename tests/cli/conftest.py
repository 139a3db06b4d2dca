import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
from PIL import Image


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Runs "train" or "cluster" in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run_main(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        try:
            code = import_module(f"snn_torch.cli.{name}").main() or 0
        except SystemExit as system_exit:
            code = system_exit.code
        stdout, stderr = capsys.readouterr()
        errors = [line for line in stderr.splitlines() if line and "%|" not in line]  # without progress bars
        if isinstance(code, str):
            errors.append(code)
        return SimpleNamespace(has_failed=bool(code), stdout=stdout, errors=errors)

    return run_main


@pytest.fixture
def photos(tmp_path, photo):
    (tmp_path / "photos" / "sub").mkdir(parents=True)
    images = {"My Photo (1), é=2.png": photo[:100], "sub/b.png": photo[100:]}
    for name, pixels in images.items():
        Image.fromarray(pixels).save(tmp_path / "photos" / name)
    return images
