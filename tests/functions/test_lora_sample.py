import importlib

import pytest


def test_each_adapter_gives_its_own_logits(tmp_path):
    pytest.importorskip("peft")
    sample = importlib.import_module("samples.lora")
    errors = sample.serve(sample.random_adapters(tmp_path), "cpu", tmp_path / "m.tc")
    assert len(errors) == 2 and max(errors) < 1e-4
